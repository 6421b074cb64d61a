"""`--expect`: checks outputs against saved ones, and reports the result."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

from tflrun.cli.options import ToleranceOptions
from tflrun.cli.results import Presenter
from tflrun.cli.terminal import complain, say
from tflrun.cli.units import counted
from tflrun.devtools.expect import Expectation, check_expected
from tflrun.devtools.expected_files import ExpectedFiles
from tflrun.ir.types import Array

_MOST_SHOWN = 10  # differences in a stream


class Checker:
    """Checks each sample in turn, and keeps the first few differences."""

    def __init__(
        self,
        arguments: Sequence[str],
        presenter: Presenter,
        precision: str,
        limits: ToleranceOptions,
        streaming: bool,
        closing: ExitStack,
    ) -> None:
        self._files = ExpectedFiles(arguments, presenter.ports, streaming, closing)
        self._presenter, self._precision, self._limits = presenter, precision, limits
        self._name, self._streaming = ", ".join(arguments), streaming
        self._differences: list[str] = []
        self._checked: Sequence[str] = ()
        self._samples = self._failed = 0
        self._ended = False

    @property
    def passed(self) -> bool:
        return not self._differences

    def check(self, outputs: Sequence[Array]) -> Expectation:
        arrays, number = self._presenter.arrays(outputs), self._samples
        self._samples += 1
        if self._ended or (expected := self._files.take(arrays)) is None:
            if not self._ended:
                self._differences.append(f"it ends after {counted(number, 'sample')}")
            self._ended, self._failed = True, self._failed + 1
            return Expectation(False, (), ())
        named = dict(zip(self._presenter.names, arrays, strict=True))
        check = check_expected(named, expected, self._precision, *self._limits)
        self._checked, self._failed = check.checked, self._failed + (not check.passed)
        if len(self._differences) < _MOST_SHOWN:
            where = f"sample {number}, " if self._streaming else ""
            self._differences += [f"{where}{found}" for found in check.mismatches]
        return check

    def finish(self) -> dict[str, Any]:
        """Check that the files have ended with the stream, and sum it up."""
        if not self._ended and self._files.has_more():
            self._differences.append(f"it has more than {counted(self._samples, 'sample')}")
        return {"passed": self.passed, "failed": self._failed, "differences": self._differences}

    def report(self, aside: bool = False) -> None:
        """Print the verdict. With `aside` it goes to standard error, to keep JSON whole."""
        lines = [f"Differs from {self._name}: {found}" for found in self._differences]
        if self.passed:
            samples = f", in {counted(self._samples, 'sample')}" if self._streaming else ""
            lines = [f"Matches {self._name}: {', '.join(self._checked)}{samples}"]
        elif self._streaming and self._failed:
            lines.append(f"Samples that differ: {self._failed} of {self._samples}")
        for line in lines:
            if aside:
                complain(line, "note" if self.passed else "error")
            else:
                say(line, "green" if self.passed else "red")
