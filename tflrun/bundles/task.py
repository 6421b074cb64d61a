"""Reads MediaPipe's container: a ZIP archive, whose members may be such archives again."""

import struct
from collections.abc import Iterator
from zipfile import ZIP_STORED, ZipFile, ZipInfo

from tflrun.bundles.member import Kind, Member, role_of
from tflrun.errors import Error, ModelError
from tflrun.limits import check_limit
from tflrun.loader.memory_file import MemoryFile
from tflrun.model_file import ModelFile

_LOCAL_HEADER = struct.Struct("<26x2H")  # it ends with the lengths of a name and an extra field
_DEEPEST = 2  # archives inside archives; a gesture recognizer has one level
_KINDS: dict[str, Kind] = {
    "TOKENIZER_MODEL": "SentencePiece tokenizer",
    "METADATA": "MediaPipe LLM metadata",
}


def read_members(file: ModelFile) -> list[Member]:
    """Return every member. One in an inner archive is named as if that were a folder."""
    whole = Member("", "data", file, range(len(file.content)))
    try:
        return list(_Reader().members(whole, 0))
    except (Error, MemoryError):
        raise
    except Exception as error:  # zipfile and its codecs have no common exception
        raise ModelError(f"the file is a truncated or damaged ZIP archive: {error}") from error


class _Reader:
    def __init__(self) -> None:
        self._unpacked_bytes = 0

    def members(self, outer: Member, depth: int) -> Iterator[Member]:
        with ZipFile(MemoryFile(outer.content)) as archive:
            entries = archive.infolist()
            if sum(entry.compress_size for entry in entries) > len(outer.span):
                raise ValueError("its members overlap")
            for entry in entries:
                # macOS's archiver adds a file of attributes, with the same suffix, for each file.
                if entry.is_dir() or entry.filename.startswith("__MACOSX/"):
                    continue
                member = self._member(archive, entry, outer)
                if member.name.endswith(".task") and depth < _DEEPEST:
                    yield from self.members(member, depth + 1)
                else:
                    yield member

    def _member(self, archive: ZipFile, entry: ZipInfo, outer: Member) -> Member:
        name = f"{outer.name}/{entry.filename}" if outer.name else entry.filename
        stem = name.rpartition("/")[2]
        role = role_of(stem) if stem.startswith("TF_LITE_") else ""
        kind = "model" if role or stem.endswith(".tflite") else _KINDS.get(stem, "data")
        if kind == "data" and not stem.endswith(".task"):  # only its size is ever asked for
            return Member(name, kind, outer.file, range(min(entry.file_size, 2**62)))
        with archive.open(entry) as stream:  # this checks the local header
            if entry.compress_type != ZIP_STORED:  # as when a bundle is zipped again by hand
                self._unpacked_bytes += entry.file_size
                check_limit(
                    "input_bytes", self._unpacked_bytes, "it unpacks to {} bytes", ModelError
                )
                unpacked = ModelFile(stream.read(entry.file_size))
                return Member(name, kind, unpacked, range(len(unpacked.content)), role)
        lengths = _LOCAL_HEADER.unpack_from(outer.content, entry.header_offset)
        start = entry.header_offset + _LOCAL_HEADER.size + sum(lengths)
        span = outer.span[start : start + entry.compress_size]
        if len(span) != entry.file_size:
            raise ValueError(f"{name!r} is incomplete")
        return Member(name, kind, outer.file, span, role, entry.CRC)
