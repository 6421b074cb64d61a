"""Records the expected values of existing cases again."""

from __future__ import annotations

from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass

from tflrun.devtools.testing.cases import read_case, replace_expected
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
        with suppress(InputError):  # the old values are missing, damaged or for other steps
            if not self.mismatches(read_case(folder), model, outputs):
                return Result(name, "passed", fallbacks=fallbacks)
        replace_expected(folder, outputs, oracle_of(model))
        return Result(name, "passed", fallbacks=fallbacks, updated=True)
