"""Shows a model's IR after any pass, and its generated source. It runs nothing."""

from __future__ import annotations

from collections.abc import Iterator

from tflrun.compiler import pipeline
from tflrun.devtools.inspection import operator_names, placed_operators
from tflrun.errors import InputError
from tflrun.ir.graph import Module
from tflrun.ir.kernel import Segment
from tflrun.ir.printer import format_module, format_segment
from tflrun.ir.verifier import verify
from tflrun.loader.module import read_module
from tflrun.model import Model, introspect
from tflrun.model_file import ModelFile


def pass_names(model: Model) -> list[str]:
    """Return the passes that this model goes through, in order."""
    backends = dict.fromkeys(step.call.backend for step in introspect(model).steps if step.call)
    passes = [*pipeline.GRAPH_PASSES, *(pipeline.KERNEL_PASSES if backends else ())]
    passes += [step for backend in backends for step in pipeline.BACKEND_PASSES[backend]()]
    return [step.name for step in passes]


def ir_after(model: Model, name: str) -> str:
    """Return the IR after a pass. It is verified after that pass and all before it."""
    names = pass_names(model)
    if name not in names:
        raise InputError(f"this model goes through no pass {name!r}, only: {', '.join(names)}")
    if any(step.name == name for step in pipeline.GRAPH_PASSES):
        return _graphs_after(introspect(model).file, name)
    return "\n\n".join(_steps_after(model, name))


def generated_sources(model: Model) -> dict[str, str]:
    """Return the OpenCL C or LLVM IR of each segment, by a name for its file."""
    inspector, files = introspect(model), {}
    inspector.replan()
    for number, (backend, segment) in enumerate(inspector.segments()):
        texts = backend.sources(
            segment, pipeline.backend_passes(backend), inspector.weights(backend)
        )
        for part, text in enumerate(texts):
            stem = f"segment{number}" + f"-{part}" * (len(texts) > 1)
            files[stem + backend.source_suffix] = text
    return files


def _graphs_after(file: ModelFile, name: str) -> str:
    texts = {}

    def observe(step: pipeline.Pass, module: Module | Segment) -> None:
        if step.verifiable:
            verify(module, step.name)
        if step.name == name and isinstance(module, Module):
            texts[name] = format_module(module)

    with pipeline.observing(observe):
        pipeline.run_graph_passes(read_module(file))
    return texts[name]


def _steps_after(model: Model, name: str) -> Iterator[str]:
    """A segment on a backend without that pass is shown after its last."""
    inspector = introspect(model)
    seen: list[tuple[str, Segment]] = []

    def observe(step: pipeline.Pass, ir: Module | Segment) -> None:
        if isinstance(ir, Segment):
            verify(ir, step.name)
            seen.append((step.name, ir))

    assert inspector.module  # parsed now, so that its passes are not observed
    with pipeline.observing(observe):
        inspector.replan()
    count = len(pipeline.KERNEL_PASSES)
    histories = (dict(seen[start : start + count]) for start in range(0, len(seen), count))
    segments = enumerate(zip(list(histories), inspector.segments(), strict=True))
    for step in inspector.steps:
        if step.call:
            number, (history, (backend, segment)) = next(segments)
            if name not in history:
                seen.clear()
                with pipeline.observing(observe):
                    backend.sources(
                        segment, pipeline.backend_passes(backend), inspector.weights(backend)
                    )
                history = dict(seen)
            shown = history.get(name) or list(history.values())[-1]
            yield format_segment(shown, f"segment {number} on {backend.name}")
        elif operators := operator_names(placed_operators(step)):
            where = "on the host" if step.in_numpy else "planned during the run"
            yield f"# {where}: {', '.join(operators)}"
