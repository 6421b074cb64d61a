"""Leaves the normalizing of a stream's pictures to the GPU that runs the model."""

from collections.abc import Sequence

from tflrun.io.fit.target import Target
from tflrun.io.fit.values import normalization_of
from tflrun.ir.types import FLOAT32
from tflrun.model import Model, introspect, load_file
from tflrun.runtime.options import Normalization


def prefers_pixels(model: Model, targets: Sequence[Target]) -> bool:
    """Say whether `taking_pixels` would gain. Integer inputs are no larger than pixels."""
    view = introspect(model)
    takes_floats = [target.port.dtype for target in targets] == [FLOAT32]
    return takes_floats and view.preferred_backend == "acl_cl" and not view.interface.keeps_state


def taking_pixels(model: Model, target: Target) -> Model:
    """Return a model that gives for a picture's bytes what `model` gives for its floats."""
    view, (mean, std) = introspect(model), normalization_of(target)
    view.store_plans()
    options = view.options._replace(pixels=Normalization(mean.tolist(), std.tolist()))
    return load_file(view.file, options)
