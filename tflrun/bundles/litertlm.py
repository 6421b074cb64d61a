"""Reads LiteRT-LM's container: a FlatBuffer that lists sections, and then those sections."""

import struct
from collections import Counter
from itertools import pairwise

from tflrun.bundles.member import Kind, Member, role_of
from tflrun.errors import ModelError
from tflrun.loader.flatbuffer import Table
from tflrun.model_file import ModelFile

_PREAMBLE = struct.Struct("<8x3I4xQ")  # three version numbers, and the end of the header
_MAJOR_VERSION = 1
_STRING_VALUE = 9
# By section type. A later minor version may add types, which are listed and otherwise ignored.
_SECTIONS: dict[int, tuple[str, Kind]] = {
    3: ("model", "model"),
    4: ("tokenizer", "SentencePiece tokenizer"),
    5: ("metadata", "LLM metadata"),
    6: ("tokenizer", "Hugging Face tokenizer"),
    7: ("weights", "weights"),
    9: ("executor_metadata", "executor metadata"),
}


def read_sections(file: ModelFile) -> tuple[str, list[Member]]:
    """Return the name of the format, with its version, and a member for each section."""
    size = len(file.content)
    _check_size(size, _PREAMBLE.size)
    major, minor, patch, header_end = _PREAMBLE.unpack_from(file.content)
    version = f"{major}.{minor}.{patch}"
    if major != _MAJOR_VERSION:
        raise ModelError(f"the bundle has version {version}; only {_MAJOR_VERSION}.x is known")
    _check_size(size, header_end)
    try:
        listing = Table.root(file.content[_PREAMBLE.size : header_end]).table(1)
        members = [_member(file, table) for table in listing.tables(0)] if listing else []
    except ModelError as error:
        raise ModelError("the bundle is damaged: its list of sections cannot be read") from error
    _check_size(size, max((member.span.stop for member in members), default=0))
    spans = sorted((member.span.start, member.span.stop) for member in members)
    edges = [header_end, *(edge for span in spans for edge in span)]
    if any(later < earlier for earlier, later in pairwise(edges)):
        raise ModelError("the bundle is damaged: its sections overlap")
    return f"LiteRT-LM {version}", _with_distinct_names(members)


def _member(file: ModelFile, section: Table) -> Member:
    number = section.integer(3, "B")
    name, kind = _SECTIONS.get(number, (f"section_of_type_{number}", "data"))
    role = ""
    for pair in section.tables(0):
        is_role = pair.text(0) == "model_type" and pair.integer(1, "B") == _STRING_VALUE
        if is_role and (value := pair.table(2)):
            role = role_of(value.text(0))
    if role:
        name = role if kind == "model" else f"{role}_{name}"
    return Member(name, kind, file, range(section.integer(1, "Q"), section.integer(2, "Q")), role)


def _with_distinct_names(members: list[Member]) -> list[Member]:
    seen: Counter[str] = Counter()
    distinct = []
    for member in members:
        seen[member.name] += 1
        count = seen[member.name]
        distinct.append(member._replace(name=f"{member.name}_{count}") if count > 1 else member)
    return distinct


def _check_size(size: int, needed: int) -> None:
    if size < needed:
        raise ModelError(f"the bundle is truncated: it has {size:,} bytes, and needs {needed:,}")
