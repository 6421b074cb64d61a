"""Toy language models whose answers are scripted, and the metadata of their bundles."""

import io
import struct
import zlib
from functools import cache

import numpy as np
import sentencepiece

from tests import bundling
from tests.models import Net, tensor
from tflrun.bundles import open_source
from tflrun.text.tokenizer import tokenizer_in_bundle

VOCABULARY = 320
BUNDLES = bundling.TRANSFORMERS / "bundles"
PAD, START, END = range(3)


def message(*fields):
    """A protobuf message. Each field is its number and an int, a float, text or bytes."""

    def varint(number):
        return (
            bytes([number]) if number < 128 else bytes([number % 128 + 128]) + varint(number >> 7)
        )

    def encoded(number, value):
        if isinstance(value, int):
            return varint(number << 3) + varint(value)
        if isinstance(value, float):
            return varint(number << 3 | 5) + struct.pack("<f", value)
        value = value.encode() if isinstance(value, str) else value
        return varint(number << 3 | 2) + varint(len(value)) + value

    return b"".join(encoded(*field) for field in fields)


def phrase(value):
    return message((2, value) if isinstance(value, str) else (1, message(*((1, i) for i in value))))


@cache
def byte_tokenizer():
    """Byte-level BPE with the special tokens <pad>, <start> and <end>: its JSON, and itself."""
    bundle = open_source(BUNDLES / "llama_int8.litertlm")[1]
    section = bundle.find("Hugging Face tokenizer").content
    return zlib.decompress(section[8:]), tokenizer_in_bundle(bundle)


@cache
def sentencepiece_model():
    """Single letters, with <s> as 1, </s> as 2, <turn> as 3 and bytes for anything else."""
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(["a cat sat on the mat"]),
        model_writer=model,
        model_type="char",
        byte_fallback=True,
        user_defined_symbols=["<turn>"],
        minloglevel=3,
    )
    return model.getvalue()


def successors(*script):
    """Logits that follow each token of the script by the next, and any other by the first."""
    table = np.zeros((VOCABULARY, VOCABULARY), "float32")
    table[:, script[0]] = 1
    table[script[:-1], script[1:]] = 2
    return table


def decoder(table, capacity=64, prefills=(), names=("tokens", "input_pos", "mask"), **more):
    """Its logits are the row of `table` for the last token. Its cache holds the tokens.

    Without a third name it has no mask. `more` adds inputs, by the shape of one token's values.
    """
    signatures, first = {}, None
    for length in (1, *prefills):
        net = Net()
        shapes = [((1, length), "int32"), ((length,), "int32"), ((1, 1, length, capacity), "bool")]
        inputs = {name: net.input(*shape) for name, shape in zip(names, shapes, strict=False)}
        inputs |= {name: net.input((1, length, *shape)) for name, shape in more.items()}
        inputs["k_cache_0"] = net.input((capacity,), "int32")
        tokens = net.op("RESHAPE", inputs[names[0]], [length], out=(length,))
        start = net.op("SLICE", inputs[names[1]], [0], [1], out=(1,))
        outputs = {"k_cache_0": net.op("DYNAMIC_UPDATE_SLICE", inputs["k_cache_0"], tokens, start)}
        if length == 1:
            logits = net.op("GATHER", table, tokens, out=tensor((1, VOCABULARY)))
            for name in more:
                logits = net.op("ADD", inputs[name], logits)
            outputs["logits"] = logits
        signatures["decode" if length == 1 else f"prefill_{length}"] = net.signature(
            inputs, outputs
        )
        first = first or net
    return first.model(*first.graph.outputs, signatures=signatures)


def bundle(model, *fields, template=None, others=()):
    """A .litertlm file with the byte tokenizer. `fields` are those of its LLM metadata."""
    json = byte_tokenizer()[0]
    fields += ((7, template),) if template else ()
    return bundling.litertlm(
        (bundling.METADATA, message(*fields)),
        (bundling.HUGGING_FACE, struct.pack("<Q", len(json)) + zlib.compress(json)),
        (bundling.MODEL, model, "prefill_decode"),
        *others,
        alignment=64,
    )
