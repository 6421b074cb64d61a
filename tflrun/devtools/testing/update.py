"""Records the expected values of existing cases again."""

from __future__ import annotations

from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from tflrun.devtools.testing.cases import EXPECTED, read_case, read_numbered, replace_expected
from tflrun.devtools.testing.record import oracle_of
from tflrun.devtools.testing.suite import Checker, Result
from tflrun.errors import InputError


@dataclass(frozen=True)
class Updater(Checker):
    """Replaces the expected values of a case that fails or has none.

    A case that passes is left alone, so that it keeps the values of its original oracle.
    """

    known_failures: Collection[str] = ()  # their outputs are wrong, so they are only checked

    def check(self, name: str) -> Result:
        folder = self.root / name
        if name in self.known_failures:
            return super().check(name)
        case = read_case(folder, with_expected=False)
        model, outputs, fallbacks = self.run(case)
        _check_replaceable(folder / EXPECTED)
        with suppress(InputError):  # the old values are missing, or for other steps or outputs
            if not self.mismatches(read_case(folder), model, outputs):
                return Result(name, "passed", fallbacks=fallbacks)
        replace_expected(folder, outputs, oracle_of(model))
        return Result(name, "passed", fallbacks=fallbacks, updated=True)


def _check_replaceable(path: Path) -> None:
    """Refuse to replace a file that is not a case's, such as a Git LFS pointer or other arrays."""
    try:
        if path.exists():
            read_numbered(path)
    except InputError as error:
        raise InputError(f"{error}. It is left as it is: remove it to record it again") from error
