"""Writes .litertlm and .task files."""

import io
import struct
import zipfile
from pathlib import Path

import flatbuffers

TRANSFORMERS = Path(__file__).parents[1] / "test_models" / "transformers"
MODEL, SENTENCEPIECE, METADATA, HUGGING_FACE, WEIGHTS, EXECUTOR = 3, 4, 5, 6, 7, 9


def litertlm(*sections, version=(1, 7, 0), alignment=16384):
    """Each section is its type, its bytes, and for a model or its weights a role."""
    first = -(-1024 // alignment) * alignment
    body, places = b"", []
    for kind, content, *role in sections:
        body += bytes(-len(body) % alignment)
        places.append((kind, first + len(body), first + len(body) + len(content), role))
        body += content
    header = section_list(places)
    preamble = struct.pack("<8s3I4xQ", b"LITERTLM", *version, 32 + len(header))
    return (preamble + header).ljust(first, b"\0") + body


def section_list(places):
    builder = flatbuffers.Builder()

    def table(*fields):
        builder.StartObject(len(fields))
        for slot, (kind, value) in enumerate(fields):
            getattr(builder, f"Prepend{kind}Slot")(slot, value, 0)
        return "UOffsetTRelative", builder.EndObject()

    def vector(tables):
        builder.StartVector(4, len(tables), 4)
        for _, offset in reversed(tables):
            builder.PrependUOffsetTRelative(offset)
        return "UOffsetTRelative", builder.EndVector()

    def text(value):
        return "UOffsetTRelative", builder.CreateString(value)

    def section(kind, start, end, roles):
        pairs = [
            table(text("model_type"), ("Uint8", 9), table(text(f"tf_lite_{r}"))) for r in roles
        ]
        return table(vector(pairs), ("Uint64", start), ("Uint64", end), ("Uint8", kind))

    builder.Finish(table(table(), table(vector([section(*place) for place in places])))[1])
    return bytes(builder.Output())


def task(members, compression=zipfile.ZIP_STORED, padding=0):
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w", compression) as archive:
        for name, member in members.items():
            archive.writestr(zipfile.ZipInfo(name), member, compression)
    return bytes(padding) + content.getvalue()
