"""Describes one output of a model: what made it, its class names and its score calibration."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from tflrun.errors import InputError
from tflrun.ir.types import Array
from tflrun.log import note, warn
from tflrun.runtime.ports import Port

if TYPE_CHECKING:
    from tflrun.loader.metadata import TensorMetadata
    from tflrun.postprocess.calibration import Calibration
    from tflrun.postprocess.labels import Labels


class Output:
    """`producer` names the operator that computed it, before any change of shape or type.

    `slot` is its position among that operator's outputs. `user_labels` are those of --labels. They
    replace the model's own `labels` wherever they fit.
    """

    def __init__(
        self,
        port: Port,
        producer: tuple[str, int] | None,
        metadata: TensorMetadata | None,
        user_labels: Labels | None,
        ports: Sequence[Port],
    ) -> None:
        self.port, self.metadata = port, metadata
        self.producer = producer[0] if producer else None
        self.slot = producer[1] if producer else 0
        self.threshold = metadata.threshold if metadata else None
        self.labels: Labels | None = None
        self.calibration: Calibration | None = None
        self._user_labels, self._ports = user_labels, ports
        self._names: dict[int | None, dict[int, str]] = {}

    def names(self, class_count: int | None) -> dict[int, str]:
        """Map class numbers to names. The count is None if the output holds class numbers."""
        if class_count not in self._names:
            self._names[class_count] = self._look_up(class_count)
        return self._names[class_count]

    def calibrated(self, scores: Array, classes: Array | None = None) -> Array:
        """Apply the output's calibration, if any. By default the last axis is the class."""
        if not self.calibration:
            return scores
        file = self.calibration.options.file
        if classes is None:
            classes = np.arange(scores.shape[-1])
            if not self.calibration.fits(len(classes)):
                cause = f"it does not have a line for each of {len(classes)} classes"
                warn(f"ignoring the model's score calibration in {file!r}: {cause}")
                return scores
        note(f"scores are calibrated by the model's {file!r}; the output's values are not")
        return self.calibration.apply(scores, classes)

    def _look_up(self, class_count: int | None) -> dict[int, str]:
        if given := self._user_labels:
            try:
                return given.by_class(class_count)
            except InputError:  # that is no error if they are meant for another output
                if not any(given.fits(port.shape[-1]) for port in self._ports if port.shape):
                    raise
        try:
            return self.labels.by_class(class_count) if self.labels else {}
        except InputError as error:
            warn(f"ignoring the model's labels: {str(error).partition('. ')[0]}")
            return {}
