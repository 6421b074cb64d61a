"""Every pass, in the order that it runs. `tflrun inspect MODEL --ir PASS` prints the IR after one.

Graph passes change a module in place, once, when it is loaded. Then, for the shapes of a run,
`partition.py` lowers neighbouring operators on one backend to a segment of kernels. Kernel passes
and that backend's own passes each return a new segment. The backend generates code from the last.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from tflrun.backends.base import Backend, RunPasses
from tflrun.compiler.attention import fuse_attention
from tflrun.compiler.fuse import fuse
from tflrun.compiler.graph.activations import quantize_asymmetrically
from tflrun.compiler.graph.counters import hoist_counters
from tflrun.compiler.graph.dataflow import check_dataflow
from tflrun.compiler.graph.inline import inline_and_fold
from tflrun.compiler.graph.numbering import number_tensors
from tflrun.compiler.graph.output_types import correct_output_types
from tflrun.compiler.graph.packed_constants import unpack_constants
from tflrun.compiler.graph.refusals import check_operators, each_graph
from tflrun.compiler.graph.regions import attach_regions
from tflrun.compiler.graph.sensitivity import mark_noise_sensitive
from tflrun.compiler.graph.sparsity import mark_dense_weights, mark_sparse_inputs
from tflrun.compiler.graph.state import expose_state
from tflrun.compiler.graph.tensor_lists import rewrite_tensor_lists
from tflrun.compiler.graph.variables import expose_variables
from tflrun.compiler.in_place import carry_in_place, update_in_place
from tflrun.compiler.permutes import insert_permutes
from tflrun.compiler.unread_pixels import drop_unread_pixels
from tflrun.ir.blocks import each_block
from tflrun.ir.graph import Module
from tflrun.ir.kernel import Segment
from tflrun.limits import Budget


class Pass(NamedTuple):
    name: str
    run: Callable[..., Any]
    verifiable: bool = True  # until its dataflow is checked, a graph may break the IR's rules


GRAPH_PASSES = (
    Pass("check-operators", check_operators, verifiable=False),
    Pass("unpack-constants", each_graph(unpack_constants), verifiable=False),
    Pass("correct-output-types", each_graph(correct_output_types), verifiable=False),
    Pass("attach-regions", attach_regions, verifiable=False),
    Pass("expose-state", each_graph(expose_state), verifiable=False),
    Pass("check-dataflow", each_graph(check_dataflow)),
    Pass("inline-and-fold", inline_and_fold),
    Pass("expose-variables", expose_variables),
    Pass("hoist-counters", hoist_counters),
    Pass("mark-noise-sensitive", mark_noise_sensitive),
    Pass("mark-sparse-inputs", each_graph(mark_sparse_inputs)),
    Pass("mark-dense-weights", each_graph(mark_dense_weights)),
    Pass("rewrite-tensor-lists", each_graph(rewrite_tensor_lists)),
    Pass("number-tensors", number_tensors),
)
# It comes first, and only for generating text.
ASYMMETRIC_PASS = Pass("quantize-asymmetrically", quantize_asymmetrically, verifiable=False)

KERNEL_PASSES = (
    Pass("lower", lambda segment, backend: segment),  # the partitioner has done it
    Pass("fuse-attention", lambda segment, backend: _with_attention(segment, backend)),
    Pass("insert-permutes", lambda segment, backend: each_block(segment, _permuter(backend))),
    Pass("fuse", lambda segment, backend: each_block(segment, fuse)),
    Pass("drop-unread-pixels", lambda segment, backend: each_block(segment, drop_unread_pixels)),
    Pass("carry-in-place", lambda segment, backend: carry_in_place(segment)),
    Pass("update-in-place", lambda segment, backend: update_in_place(segment)),
)


def _with_attention(segment: Segment, backend: Backend) -> Segment:
    return each_block(segment, fuse_attention) if backend.runs_attention else segment


def _permuter(backend: Backend) -> Callable[[Segment], Segment]:
    return lambda segment: insert_permutes(segment, backend.reads_in_place)


def _cpu_passes() -> Sequence[Pass]:
    from tflrun.backends.cpu.transforms.duplicate_stores import drop_duplicate_stores
    from tflrun.backends.cpu.transforms.few_outputs import widen_few_outputs
    from tflrun.backends.cpu.transforms.few_rows import reduce_few_rows
    from tflrun.backends.cpu.transforms.operands import pack_operands
    from tflrun.backends.cpu.transforms.packed_operands import read_weights_in_place
    from tflrun.backends.cpu.transforms.paired import pair_channels
    from tflrun.backends.cpu.transforms.repeated_terms import cache_repeated_terms
    from tflrun.backends.cpu.transforms.split_depth import split_depth
    from tflrun.backends.cpu.transforms.split_reductions import split_long_reductions
    from tflrun.backends.cpu.transforms.transposed_epilogues import split_transposed_epilogues
    from tflrun.backends.cpu.transforms.window_operands import convert_window_operands
    from tflrun.backends.cpu.transforms.winograd import use_winograd

    return (
        Pass("cache-repeated-terms", cache_repeated_terms),
        Pass("split-long-reductions", split_long_reductions),
        Pass("read-weights-in-place", read_weights_in_place),
        Pass("reduce-few-rows", reduce_few_rows),
        Pass("split-transposed-epilogues", split_transposed_epilogues),
        Pass("widen-few-outputs", widen_few_outputs),
        Pass("winograd", use_winograd),
        Pass("split-depth", split_depth),
        Pass("convert-window-operands", convert_window_operands),
        Pass("pair-channels", pair_channels),
        Pass("pack-operands", pack_operands),
        Pass("drop-duplicate-stores", drop_duplicate_stores),
    )


def _acl_cl_passes() -> Sequence[Pass]:
    from tflrun.backends.acl_cl.transforms.narrow import narrow_inputs, narrow_to_float16
    from tflrun.backends.acl_cl.transforms.pad_channels import pad_channels
    from tflrun.backends.acl_cl.transforms.split import split_long_reductions
    from tflrun.backends.acl_cl.transforms.split_attention import split_attention
    from tflrun.compiler.chains import shorten_chains

    def by_block(name: str, run: Callable[[Segment, Any], Segment]) -> Pass:
        return Pass(name, lambda segment, gpu: each_block(segment, lambda block: run(block, gpu)))

    return (
        by_block("split-attention", lambda b, gpu: split_attention(b, gpu.device.traits.units)),
        by_block("shorten-chains", lambda block, gpu: shorten_chains(block)),
        by_block("pad-channels", pad_channels),
        by_block("narrow-to-float16", narrow_to_float16),
        Pass("narrow-inputs", narrow_inputs),
        by_block("split-long-reductions", split_long_reductions),
    )


# Functions, so that a model on one backend does not import the other's passes.
BACKEND_PASSES = {"cpu": _cpu_passes, "acl_cl": _acl_cl_passes}

Observer = Callable[[Pass, Module | Segment], None]
_observers: list[Observer] = []


@contextmanager
def observing(observer: Observer) -> Iterator[None]:
    """Call `observer` with the IR after each pass that runs within this block, on any thread."""
    _observers.append(observer)
    try:
        yield
    finally:
        _observers.remove(observer)


def run_graph_passes(module: Module, asymmetric: bool = False) -> Module:
    with Budget(module.stored_bytes):
        for step in (ASYMMETRIC_PASS, *GRAPH_PASSES) if asymmetric else GRAPH_PASSES:
            step.run(module)
            _notify(step, module)
    return module


def run_kernel_passes(segment: Segment, backend: Backend) -> Segment:
    return _run(KERNEL_PASSES, segment, backend)


def backend_passes(backend: Backend) -> RunPasses:
    """Return what a backend calls to run its own passes, unless it finds the code in its cache."""

    def run(segment: Segment, context: Any) -> Segment:
        return _run(BACKEND_PASSES[backend.name](), segment.numbered(), context)

    return run


def _run(passes: Sequence[Pass], segment: Segment, context: Any) -> Segment:
    for step in passes:
        segment = step.run(segment, context)
        _notify(step, segment)
    return segment


def _notify(step: Pass, ir: Module | Segment) -> None:
    for observer in _observers:
        observer(step, ir)
