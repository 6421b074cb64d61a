"""One part of a bundle, whatever the container."""

from __future__ import annotations

from typing import Literal, NamedTuple, TypeAlias

from tflrun.model_file import ModelFile

Kind: TypeAlias = Literal[
    "model",
    "weights",
    "SentencePiece tokenizer",
    "Hugging Face tokenizer",
    "LLM metadata",
    "MediaPipe LLM metadata",
    "executor metadata",
    "data",
]


class Member(NamedTuple):
    """`file` is the bundle's own, unless the member had to be unpacked."""

    name: str
    kind: Kind
    file: ModelFile
    span: range
    role: str = ""  # of a language model's part, or of its weights: "embedder"
    checksum: int | None = None  # CRC-32

    @property
    def content(self) -> memoryview:
        return self.file.content[self.span.start : self.span.stop]


def role_of(model_type: str) -> str:
    return model_type.lower().removeprefix("tf_lite_")
