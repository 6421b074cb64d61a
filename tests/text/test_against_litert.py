"""Converted decoders give what LiteRT gives when it is driven by hand, a token at a time."""

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter

import tflrun
from tests.decoders import BUNDLES
from tflrun.bundles import open_model

PROMPT = np.random.default_rng(0).integers(3, 320, 45).tolist()  # longer than the ring buffer
WINDOW = 8


def runner(path, signature):
    content = bytes(open_model(path).content)
    return Interpreter(model_content=content).get_signature_runner(signature)


def by_hand(name, prompt, count):
    """Greedy tokens, and the logits after the prompt. Only `decode` runs, on XNNPACK."""
    path, apart = BUNDLES / f"{name}.litertlm", "embedder" in name
    decode = runner(path, "decode_cache_64" if apart else "decode")
    embed = apart and runner(f"{path}:embedder", "decode_embedder")
    feed = {key: np.zeros(d["shape"], d["dtype"]) for key, d in decode.get_input_details().items()}
    tokens, rows = list(prompt), []
    for at in range(len(prompt) + count - 1):
        token, mask = np.array([[tokens[at]]], "int32"), feed["mask"]
        feed |= embed(token_ids=token) if apart else {"tokens": token}
        feed["input_pos"][0] = at
        visible = np.arange(mask.shape[-1]) <= at
        mask[:] = visible if mask.dtype == bool else np.where(visible, 0, -1e30)
        if "param_tensor" in feed:
            feed["param_tensor"][..., :3] = at, at + 1, at + 1
            feed["local_mask"][:] = False
            feed["local_mask"][..., np.arange(max(at - WINDOW + 1, 0), at + 1) % 32] = True
        feed |= decode(**feed)
        rows.append(feed.pop("logits").ravel())
        if at + 1 == len(tokens):
            tokens.append(int(rows[-1].argmax()))
    return tokens[len(prompt) :], rows[len(prompt) - 1]


def logits_after(model, prompt):
    model._decoder.rewind_for(prompt)
    return model._decoder.prefill(prompt)


@pytest.mark.parametrize(
    ("name", "backend"),
    [
        ("gemma_float", "cpu"),
        ("gemma_ring_gpu", "reference"),
        ("llama_embedder", "reference"),
        ("lfm2_float", "reference"),
    ],
)
def test_greedy_tokens_and_logits(name, backend):
    model = tflrun.LanguageModel(BUNDLES / f"{name}.litertlm", backend=backend, strict=True)
    tokens, _ = by_hand(name, PROMPT, 6)
    answer = model.generate(PROMPT, max_tokens=6)
    assert "".join(answer) == answer.text
    assert answer.tokens == tokens
    # The first leaves the cache's tokens halfway. The second goes on from that, nearly to the end.
    for prompt in (PROMPT[:11] + PROMPT[:9], PROMPT[:11] + PROMPT + PROMPT[:7]):
        _, logits = by_hand(name, prompt, 1)
        np.testing.assert_allclose(logits_after(model, prompt), logits, rtol=0, atol=1e-4)


def test_activations_are_quantized_as_xnnpack_does_but_only_here():
    path = BUNDLES / "llama_int8.litertlm"
    _, expected = by_hand("llama_int8", [7], 1)

    def as_run_gives():
        model = tflrun.load(path, "cpu", signature="decode")
        feed = {port.name: np.zeros(port.shape, port.dtype) for port in model.inputs}
        feed["tokens"][:], feed["mask"][..., 1:] = 7, -1e30
        return model.run(**feed)["logits"].ravel()

    generated = logits_after(tflrun.LanguageModel(path, backend="reference"), [7])
    np.testing.assert_allclose(generated, expected, rtol=0, atol=1e-4)
    assert np.abs(as_run_gives() - expected).max() > 0.005
