"""What loading refuses, and what it makes of calls and variables."""

import numpy as np
import pytest

import tflrun
from tests import programs
from tests.editing import pack, unpack
from tests.models import Net, constant, litert, tensor
from tests.programs import assign, counted_loop, initializer, read, scope, variable
from tflrun.compiler.pipeline import run_graph_passes
from tflrun.loader.module import read_module
from tflrun.ops import Alias

X = np.array([1, -2], "float32")


def remaining(model):
    """The operators that a run of the first subgraph computes."""
    return [
        n.op
        for n in run_graph_passes(read_module(model)).graphs[0].nodes
        if not isinstance(n, Alias)
    ]


def negation(like):
    net, (x,) = scope(like)
    return net.returning(net.op("NEG", x))


def composite(net, body, *inputs, **fields):
    return net.op("STABLEHLO_COMPOSITE", *inputs, decomposition_subgraph_index=body, **fields)


def test_a_tensor_that_nothing_writes():
    net = Net()
    with pytest.raises(tflrun.ModelError, match="nothing has written"):
        tflrun.load(net.model(net.op("ADD", net.input((2,)), tensor((2,)))))


def test_a_cycle():
    net, later = Net(), tensor((2,))
    net.op("NEG", net.op("ADD", net.input((2,)), later), out=later)
    with pytest.raises(tflrun.ModelError, match=r"ADD \(operator 0\) reads tensor 1"):
        tflrun.load(net.model(later))


def test_a_tensor_written_twice():
    net = Net()
    y = net.op("NEG", x := net.input((2,)))
    with pytest.raises(tflrun.ModelError, match="has a value already"):
        tflrun.load(net.model(net.op("ABS", x, out=y)))


def test_a_constant_that_is_read_and_then_written():
    net, value = Net(), constant(X)
    with pytest.raises(tflrun.ModelError, match="has a value already"):
        tflrun.load(net.model(net.op("ADD", net.input((2,)), value, out=value)))


def test_a_fault_among_constants_is_the_models():
    net = Net()
    with pytest.raises(tflrun.ModelError, match="GATHER"):
        tflrun.load(net.model(net.op("GATHER", X, [2])))


@pytest.mark.parametrize(("target", "message"), [(0, "recursive"), (9, "subgraph 9"), (-1, "-1")])
def test_a_bad_call(target, message):
    model = unpack(programs.endless_loop())
    model.subgraphs[0].operators[0].builtinOptions.bodySubgraphIndex = target
    with pytest.raises(tflrun.ModelError, match=message):
        tflrun.load(pack(model))


def test_a_composite_is_inlined_at_each_use():
    net = Net()
    body = negation(x := net.input((2,)))
    model = net.model(composite(net, body, net.op("ABS", composite(net, body, x))))
    assert remaining(model) == ["NEG", "ABS", "NEG"]
    loaded = tflrun.load(model, backend="reference")
    assert loaded.run(X)[0].tolist() == [-1, -2]
    listed = [(p.subgraph, p.index, p.op[:3]) for p in loaded.placement]
    assert listed == [(0, 0, "STA"), (0, 1, "ABS"), (0, 2, "STA"), (1, 0, "NEG")]


def test_an_inlined_subgraph_keeps_its_own_scales():
    net, body = Net(), Net()
    body.returning(body.op("DEQUANTIZE", body.input((1,), "int8", scale=0.5), out=tensor((1,))))
    model = net.model(
        composite(net, body.graph, net.input((1,), "int8", scale=3), out=tensor((1,)))
    )
    assert tflrun.load(model, backend="reference").run([4])[0] == 2


def test_a_composite_must_match_its_subgraph():
    net = Net()
    model = net.model(composite(net, negation(tensor((2,), "int32")), net.input((2,))))
    with pytest.raises(tflrun.ModelError, match="do not match"):
        tflrun.load(model)


def test_a_branch_on_a_constant_is_inlined():
    net = Net()
    x = net.input((2,))
    other, (y,) = scope(x)
    branches = {"then_subgraph_index": negation(x), "else_subgraph_index": other.returning(y)}
    assert remaining(net.model(net.op("IF", True, x, out=tensor((2,)), **branches))) == ["NEG"]


@pytest.mark.parametrize(("iterations", "ops"), [(0, []), (3, ["ADD"] * 3), (400, ["WHILE"])])
def test_only_a_short_counted_loop_is_unrolled(iterations, ops):
    def iteration(body, i, x):
        return [body.op("ADD", x, body.op("CAST", i, out=tensor()))]

    net = Net()
    model = net.model(
        *counted_loop(net, constant(0), constant(iterations), [net.input((2,))], iteration)
    )
    assert remaining(model) == ops
    assert tflrun.load(model, "reference").run(X)[0].tolist() == litert(model, X)[0].tolist()


def test_initialized_variables_become_state():
    assert remaining(programs.running_total()) == ["ADD"]


def test_a_variable_that_a_loop_assigns_becomes_state(backend):
    def iteration(body, i):
        assign(body, "v", body.op("ADD", read(body, "v", (2,)), 1.0))
        return []

    net = Net()
    net.op("CALL_ONCE", out=[], init_subgraph_index=initializer(v=[0, 5], w=[1, 1]))
    counted_loop(net, constant(0), net.input((), "int32"), [], iteration)
    model = net.model(net.op("ADD", read(net, "v", (2,)), read(net, "w", (2,))))
    assert remaining(model) == ["WHILE", "ADD"]
    loaded = tflrun.load(model, backend, strict=True)
    assert [loaded.run(2)[0].tolist() for _ in range(2)] == [[3, 8], [5, 10]]
    loaded.reset()
    assert loaded.run(0)[0].tolist() == [1, 6]


def test_a_handle_may_be_passed_to_a_branch(backend):
    net, branch = Net(), Net()
    branch.op("ASSIGN_VARIABLE", branch.input((), "int32", storage="RESOURCE"), X, out=[])
    skip = Net()
    skip.input((), "int32", storage="RESOURCE")
    net.op("CALL_ONCE", out=[], init_subgraph_index=initializer(v=[7, 7]))
    branches = {"then_subgraph_index": branch.graph, "else_subgraph_index": skip.graph}
    net.op("IF", net.input((), "bool"), variable(net, "v"), out=[], **branches)
    content = net.model(read(net, "v", (2,)))
    assert remaining(content) == ["IF"]
    model = tflrun.load(content, backend)
    seen = [model.run(flag)[0].tolist() for flag in (False, True, False)]
    assert seen == [[7, 7], [1, -2], [1, -2]]


@pytest.mark.parametrize("assigner", ["body", "condition"])
def test_a_handle_may_pass_through_a_loop(backend, assigner):
    """It adds 1 to a variable until that reaches x, and then reads it by the loop's result."""

    def handle():
        return tensor((), "int32", storage="RESOURCE")

    parts = {"condition": Net(), "body": Net()}
    for name, part in parts.items():
        v, end = part.input((), "int32", storage="RESOURCE"), part.input(())
        if name == assigner:
            more = part.op("ADD", part.op("READ_VARIABLE", v, out=tensor()), 1.0)
            part.op("ASSIGN_VARIABLE", v, more, out=[])
        now = part.op("READ_VARIABLE", v, out=tensor())
        is_below = part.op("LESS", now, end, out=tensor((), "bool"))
        part.returning(*((v, end) if name == "body" else (is_below,)))
    net = Net()
    net.op("CALL_ONCE", out=[], init_subgraph_index=initializer(v=0))
    graphs = {f"{name[:4]}_subgraph_index": part.graph for name, part in parts.items()}
    v, _ = net.op("WHILE", variable(net, "v"), net.input(()), out=[handle(), tensor()], **graphs)
    content = net.model(net.op("READ_VARIABLE", v, out=tensor()))
    assert ("READ_VARIABLE" in remaining(content)) == (assigner == "condition")
    model = tflrun.load(content, backend)
    assert [model.run(end)[0] for end in (3, 7, 0)] == [3, 7, 7 + (assigner == "condition")]


def test_an_assignment_before_call_once_is_overwritten_only_once():
    net = Net()
    assign(net, "v", net.input((2,)))
    net.op("CALL_ONCE", out=[], init_subgraph_index=initializer(v=[7, 7]))
    model = tflrun.load(net.model(read(net, "v", (2,))), backend="reference")
    assert [model.run(X)[0].tolist() for _ in range(2)] == [[7, 7], [1, -2]]


def test_a_variable_that_nothing_assigns():
    net = Net()
    with pytest.raises(tflrun.ModelError, match="before anything is assigned"):
        tflrun.load(net.model(read(net, "v", (2,))), backend="reference").run()
