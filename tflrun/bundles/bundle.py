"""A bundle's members, and the choice of a model among them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from tflrun.bundles.member import Kind, Member, role_of
from tflrun.errors import InputError, ModelError
from tflrun.model_file import ModelFile, check_crc

DECODER = "prefill_decode"  # the role of a language model's main part
_MOST_LISTED = 20


class Bundle(NamedTuple):
    path: str  # empty if it was given as bytes
    format: str
    members: list[Member]

    @property
    def models(self) -> list[Member]:
        return [member for member in self.members if member.kind == "model"]

    @property
    def main_model(self) -> Member | None:
        """The model that the bundle's path alone means: its decoder, or its only model."""
        return self.find("model", DECODER) or (self.models[0] if len(self.models) == 1 else None)

    def find(self, kind: Kind, role: str | None = None) -> Member | None:
        return next((m for m in self.members if m.kind == kind and role in (None, m.role)), None)

    def read(self, member: Member) -> bytes:
        check_crc(member.content, member.checksum)
        return bytes(member.content)

    def model(self, name: str | None) -> Member:
        """Return the model with this name or role. Folders and `.tflite` may be left out."""
        if not self.models:
            raise ModelError(f"the bundle holds no model, only: {_listed(self.members)}")
        if name is None:
            if main := self.main_model:
                return main
            example = f"{self.path or 'FILE'}:{self.models[0].name}"
            raise InputError(
                f"the bundle holds several models: {_listed(self.models)}. Name one: {example}"
            )
        found = [m for m in self.models if m.name == name] or [
            m for m in self.models if _is_short_for(name, m)
        ]
        if len(found) == 1:
            return found[0]
        if found:
            raise InputError(f"{name!r} could mean any of: {_listed(found)}")
        raise InputError(f"the bundle has no model {name!r}; it has: {_listed(self.models)}")

    def open(self, model: Member) -> ModelFile:
        weights = self.find("weights", model.role)
        return model.file.part(model.span, weights.span if weights else None, model.checksum)


def read_bundle(file: ModelFile, path: str) -> Bundle | None:
    """Return the bundle that a file is, or None if it is something else."""
    start = bytes(file.content[:512])
    if start.startswith(b"LITERTLM"):
        from tflrun.bundles.litertlm import read_sections

        return Bundle(path, *read_sections(file))
    if start.lstrip(b"\0").startswith(b"PK\x03\x04"):  # MediaPipe pads the start, to align models
        from tflrun.bundles.task import read_members

        bundle = Bundle(path, "MediaPipe task", read_members(file))
        return bundle if bundle.models else None  # the loader tells what else an archive is
    return None


def _is_short_for(name: str, model: Member) -> bool:
    is_role = bool(name) and role_of(name) == model.role
    return is_role or f"/{model.name}".endswith((f"/{name}", f"/{name}.tflite"))


def _listed(members: Sequence[Member]) -> str:
    names = ", ".join(repr(member.name[:200]) for member in members[:_MOST_LISTED]) or "nothing"
    more = len(members) - _MOST_LISTED
    return f"{names} and {more} more" if more > 0 else names
