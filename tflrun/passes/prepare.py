"""Everything that is done to a model once, between reading it and planning a run."""

from tflrun.ir.graph import Module
from tflrun.limits import Budget
from tflrun.ops import check_supported
from tflrun.passes.calls import callees_first, loop_parts
from tflrun.passes.counters import hoist_counters
from tflrun.passes.dataflow import check_dataflow
from tflrun.passes.inline import Inliner
from tflrun.passes.regions import attach_regions
from tflrun.passes.sensitivity import mark_noise_sensitive
from tflrun.passes.state import expose_state
from tflrun.passes.variables import expose_variables


def prepare(module: Module) -> Module:
    check_supported(module)
    inliner = Inliner(module)
    with Budget(module.stored_bytes):
        for graph in callees_first(module):
            attach_regions(graph, module)
            expose_state(graph)
            check_dataflow(graph)
            inliner.simplify(graph)
        expose_variables(module)
    for index in set.union(*loop_parts(module)):
        hoist_counters(module.graphs[index])
    mark_noise_sensitive(module)
    return module
