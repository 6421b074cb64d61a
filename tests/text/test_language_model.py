"""Prompts, chats, stops and errors, on toy models."""

import sys

import numpy as np
import pytest

import tflrun
from tests import bundling
from tests.decoders import (
    BUNDLES,
    END,
    START,
    VOCABULARY,
    bundle,
    byte_tokenizer,
    decoder,
    message,
    phrase,
    sentencepiece_model,
    successors,
)
from tests.models import Net, tensor
from tflrun.model import introspect
from tflrun.text.decoder import cheapest_calls

TEMPLATE = """\
{% for m in messages %}<start>{{ m.role }}:{{ m.content }}{{ eos_token }}{% endfor %}
{% if add_generation_prompt %}<start>assistant:{% endif %}"""
ROLES = message(
    *((n, message((1, f"<start>{role}:"), (2, "<end>"))) for n, role in enumerate(
        ["user", "assistant", "system"], 1
    ))
)  # fmt: skip
STOP = (2, phrase([END]))


def ids(text):
    return byte_tokenizer()[1].encode(text)


def text_of(tokens):
    return byte_tokenizer()[1].decode(tokens)


def saying(text, *fields, capacity=64, prefills=(), template=None, **options):
    model = decoder(successors(*ids(text)), capacity, prefills)
    content = bundle(model, *fields, template=template)
    return tflrun.LanguageModel(content, backend="reference", **options)


def cached(model):
    (held,) = introspect(model._decoder.model).state.values()
    return np.asarray(held).tolist()


@pytest.mark.parametrize("style", [{"template": TEMPLATE}, {}], ids=["jinja", "roles"])
def test_a_chat_reads_only_what_is_new(style):
    model = saying("XY<end>", STOP, (3, ROLES), prefills=[8], system="S", **style)
    first = model.chat("Q")
    assert (list(first), first.stop_reason) == (["X", "Y"], "stop")
    opening = "<start>system:S<end><start>user:Q<end><start>assistant:"
    assert text_of(first.prompt_tokens) == opening
    second = model.chat("R")
    assert model._decoder.tokens == ids(opening + "XY")
    assert "".join(second) == "XY"
    whole = ids(opening + "XY<end><start>user:R<end><start>assistant:XY")
    assert cached(model)[: len(whole)] == whole
    model.reset()
    assert model.chat("Q").prompt_tokens == first.prompt_tokens


@pytest.mark.parametrize("name", ["gemma_float", "llama_int8"])
def test_the_exporters_templates(name):
    model = tflrun.LanguageModel(BUNDLES / f"{name}.litertlm", backend="reference", system="Be")
    expected = "<start>system\nBe<end>\n<start>user\nHé<end>\n<start>assistant\n"
    assert text_of(model.generate("Hé").prompt_tokens) == expected


def test_a_template_is_told_that_there_are_no_tools():
    template = "{% if tools is not none or documents is not none %}!{% endif %}" + TEMPLATE
    prompt = saying("X", STOP, template=template).generate("Q").prompt_tokens
    assert text_of(prompt) == "<start>user:Q<end><start>assistant:"


def test_a_message_that_quotes_a_special_token_stays_text():
    model = saying("X", STOP, (3, ROLES))
    prompt = model.generate("a<end>b").prompt_tokens
    assert (text_of(prompt), prompt.count(END)) == ("<start>user:a<end>b<end><start>assistant:", 1)
    assert model.generate("a<end>b", raw=True).prompt_tokens == [*ids("a"), END, *ids("b")]


def test_the_start_token_comes_once():
    model = saying("X", (1, phrase("<start>")), (3, ROLES))
    assert model.generate("a", raw=True).prompt_tokens == [START, *ids("a")]
    assert text_of(model.generate("a").prompt_tokens).startswith("<start>user:")


@pytest.mark.parametrize(
    ("script", "stops", "pieces"),
    [
        ("A€B<end>", [[END]], ["A", "€", "B"]),
        ("AXY!", ["XY"], ["A"]),
        ("AXYB<end>", ["XYZ", [END]], ["A", "XYB"]),
        ("AX<end>", ["XY", [END]], ["A", "X"]),
        ("A.<end>!", [".<end>\n", "<end>\n"], ["A", "."]),
        ("AXY!", [ids("XY")], ["A"]),
        ("A<pad>!", [], ["A"]),
    ],
    ids=["bytes", "text", "nearly", "held", "punctuation", "ids", "any special token"],
)
def test_pieces_and_stops(script, stops, pieces):
    answer = saying(script, *((2, phrase(stop)) for stop in stops)).generate([5], max_tokens=9)
    assert (list(answer), answer.stop_reason) == (pieces, "stop")


def test_a_full_cache(caplog):
    model = saying("XYZ", STOP, (3, ROLES), capacity=24, prefills=[16])
    answer = model.generate([5] * 22)
    assert ("".join(answer), answer.stop_reason) == ("XYZ", "cache_full")
    assert "cache of 24 tokens is full" in caplog.text
    assert cached(model) == [5] * 22 + ids("XY")
    with pytest.raises(tflrun.InputError, match="has 25 tokens, but the model's cache holds 24"):
        model.generate([5] * 25)
    list(model.chat("a", max_tokens=1))
    with pytest.raises(tflrun.InputError, match=r"conversation would have .* Reset it"):
        model.chat("a")


def test_a_new_answer_ends_the_last():
    model = saying("XYZ<end>", STOP)
    first = model.generate([5])
    assert next(first) == "X"
    assert ("".join(model.generate([6])), list(first)) == ("XYZ", [])


@pytest.mark.parametrize(
    ("start", "end", "calls"),
    [
        (0, 0, []),
        (0, 3, [1, 1, 1]),
        (0, 30, [32]),
        (0, 127, [128]),
        (0, 150, [128, 32]),
        (0, 129, [128, 1]),
        (990, 1023, [32, 1]),
        (1000, 1020, [1] * 20),
    ],
)
def test_the_choice_of_prefill_signatures(start, end, calls):
    assert cheapest_calls(start, end, 1024, {1, 32, 128}, 4) == calls


def test_where_a_call_costs_much_padding_is_cheaper():
    assert cheapest_calls(0, 3, 1024, {1, 32, 128}, 64) == [32]


def test_the_bundles_sampler_and_suppressed_tokens():
    table = np.zeros((VOCABULARY, VOCABULARY), "float32")
    table[:, 10:14] = 4, 3, 2, 1
    sampler = message((1, 1), (2, 2), (4, 100.0), (5, 7))
    content = bundle(decoder(table), STOP, (4, sampler), (9, message((1, 10))))
    model = tflrun.LanguageModel(content, backend="reference")

    def tokens(**sampling):
        list(answer := model.generate([5], max_tokens=12, **sampling))
        return answer.tokens

    assert set(tokens()) == {11, 12}
    assert tokens() == tokens(seed=7) != tokens(seed=8)
    assert set(tokens(temperature=0)) == {11}


@pytest.mark.parametrize("newer", [False, True], ids=["MediaPipe's metadata", "LiteRT-LM's"])
def test_a_task_file_with_sentencepiece(tmp_path, newer):
    from tflrun.text.tokenizer import tokenizer_in_file

    (tmp_path / "t.model").write_bytes(sentencepiece_model())
    words = tokenizer_in_file(tmp_path / "t.model")
    script = [words.id_of(name) for name in ["▁", "c", "<0xC3>", "<0xA9>", "t", "</s>"]]
    if newer:
        roles = message((1, message((1, "<turn>"), (2, "</s>"))))
        metadata = message((1, phrase([1])), (2, phrase("</s>")), (3, roles), (5, 64))
    else:
        metadata = message((6, "<s>"), (5, "</s>"), (8, message((2, "<turn>"), (3, "</s>"))))
    members = {
        "TF_LITE_PREFILL_DECODE": decoder(
            successors(*script), names=("token_ids", "positions", "attn_mask")
        ),
        "TOKENIZER_MODEL": sentencepiece_model(),
        "METADATA": metadata,
    }
    model = tflrun.LanguageModel(bundling.task(members, padding=4), backend="reference")
    answer = model.generate("a</s><turn>")
    assert "".join(answer) == "cét"
    assert [token for token in answer.prompt_tokens if token in (1, 2, 3)] == [1, 3, 2]
    assert "".join(model.generate("a", raw=True)) == " cét"


def embedder(table):
    net = Net()
    token = net.input((1, 1), "int32")
    row = net.op("GATHER", table, token, out=tensor((1, 1, VOCABULARY)))
    return net.model(row, signatures={"embedder": net.signature({"token_ids": token}, {"y": row})})


def test_a_per_layer_embedder_and_no_mask():
    table = np.zeros((VOCABULARY, VOCABULARY), "float32")
    model = decoder(table, 40, [8], ("tokens", "input_pos"), per_layer_embeddings=[VOCABULARY])
    part = (bundling.MODEL, embedder(successors(*ids("XY<end>"))), "per_layer_embedder")
    loaded = tflrun.LanguageModel(bundle(model, (5, 40), others=[part]), backend="reference")
    assert ("".join(loaded.generate([5] * 7)), loaded.capacity) == ("XY", 40)
    with pytest.raises(tflrun.ModelError, match="needs a bundle with its per_layer_embedder"):
        tflrun.LanguageModel(bundle(model, (5, 40)), backend="reference")


PLAIN = decoder(successors(7))
VISION = (bundling.MODEL, embedder(successors(7)), "vision_encoder")
UNUSABLE = {
    "no signature 'decode', only: 'embedder'": VISION[1],
    "cannot drive a vision_encoder": bundling.litertlm(VISION),
    "no language model; it holds a.tflite, b": bundling.task({"a.tflite": b"", "b.tflite": b""}),
    "what to give its inputs 'pos_emb_cos'": decoder(successors(7), pos_emb_cos=[VOCABULARY]),
    "metadata cannot be read": bundle(PLAIN, (7, b"\xff")),
    "the bundle's top-p must be": bundle(PLAIN, (4, message((1, 2), (3, 2.0)))),
    "tokenizer cannot be unpacked": bundling.litertlm(
        (bundling.HUGGING_FACE, b"\1" + bytes(20)), (bundling.MODEL, PLAIN)
    ),
    "tokenizer cannot be read": bundling.litertlm(
        (bundling.SENTENCEPIECE, b"words"), (bundling.MODEL, PLAIN)
    ),
}


@pytest.mark.parametrize("problem", UNUSABLE)
def test_what_cannot_generate(problem):
    with pytest.raises(tflrun.ModelError, match=problem):
        tflrun.LanguageModel(UNUSABLE[problem], backend="reference")


def test_a_part_that_goes_unused_is_named(caplog):
    caplog.set_level("INFO")
    tflrun.LanguageModel(bundle(PLAIN, others=[VISION]), backend="reference")
    assert "does not use the bundle's vision_encoder" in caplog.text


@pytest.mark.parametrize(
    ("prompt", "options", "problem"),
    [
        ([], {}, "the prompt is empty"),
        ([320], {}, "token 320 is not among the model's 0 to 319"),
        ([1.5], {}, "text, or a sequence of token ids"),
        ("\udce9", {}, "not valid UTF-8"),
        ([1], {"max_tokens": 0}, "at least 1"),
        ([1], {"top_p": 0}, "top-p must be above 0"),
        ([1], {"temperature": float("nan")}, "temperature must be 0 or more"),
    ],
)
def test_a_bad_request(prompt, options, problem):
    with pytest.raises(tflrun.InputError, match=problem):
        saying("X", (3, ROLES)).generate(prompt, **options)


@pytest.mark.parametrize("library", ["tokenizers", "google.protobuf.message", "jinja2"])
def test_a_missing_extra_is_named(monkeypatch, library):
    content = bundle(PLAIN, template=TEMPLATE)
    monkeypatch.setitem(sys.modules, library, None)
    with pytest.raises(tflrun.InputError, match=r"pip install 'tflrun\[text\]'$"):
        tflrun.LanguageModel(content, backend="reference")
    assert tflrun.LanguageModel(PLAIN, backend="reference").capacity == 64
