"""Small models with control flow and state."""

import numpy as np

from tests.models import Net, tensor


def scope(*like):
    """A subgraph with inputs like these tensors."""
    net = Net()
    return net, [net.input(t.shape, t.dtype, free_axes=t.free_axes) for t in like]


def counted_loop(net, start, stop, values, iteration):
    """`for i in range(start, stop): values = iteration(body, i, *values)`, with tensor bounds."""
    state = [start, stop, *values]
    condition, (i, end, *_) = scope(*state)
    condition.returning(condition.op("LESS", i, end, out=tensor((), "bool")))
    body, (i, end, *inner) = scope(*state)
    results = iteration(body, i, *inner)
    body.returning(body.op("ADD", i, 1), end, *results)
    outputs = [tensor(t.shape, t.dtype, free_axes=t.free_axes) for t in state]
    net.op(
        "WHILE",
        *state,
        out=outputs,
        cond_subgraph_index=condition.graph,
        body_subgraph_index=body.graph,
    )
    return outputs[2:]


def endless_loop(step=("ADD", 1.0)):
    """It runs while x is not NaN, and applies `step` to x in each iteration."""
    net = Net()
    x = net.input(())
    condition, (value,) = scope(x)
    condition.returning(condition.op("EQUAL", value, value, out=tensor((), "bool")))
    body, (value,) = scope(x)
    body.returning(body.op(step[0], value, *step[1:]))
    options = {"cond_subgraph_index": condition.graph, "body_subgraph_index": body.graph}
    return net.model(net.op("WHILE", x, **options))


def variable(net, name):
    handle = tensor((), "int32", storage="RESOURCE")
    return net.op("VAR_HANDLE", out=handle, container="", shared_name=name)


def read(net, name, shape):
    return net.op("READ_VARIABLE", variable(net, name), out=tensor(shape))


def assign(net, name, value):
    net.op("ASSIGN_VARIABLE", variable(net, name), value, out=[])


def initializer(**values):
    net = Net()
    for name, value in values.items():
        assign(net, name, np.asarray(value, "float32"))
    return net.graph


def running_total():
    """Its signature `add` adds x to the total and gives that; `scaled` gives the total times x."""
    start = initializer(total=[10, 20])
    add, scaled = Net(), Net()
    for net in (add, scaled):
        net.op("CALL_ONCE", out=[], init_subgraph_index=start)
    x, factor = add.input((2,)), scaled.input((2,))
    total = add.op("ADD", read(add, "total", (2,)), x)
    assign(add, "total", total)
    product = scaled.op("MUL", read(scaled, "total", (2,)), factor)
    signatures = {
        "add": add.signature({"x": x}, {"total": total}),
        "scaled": scaled.signature({"x": factor}, {"product": product}),
    }
    return add.model(total, signatures=signatures)


def recurrent_cell():
    """An RNN, whose state is a variable tensor."""
    net = Net()
    weights = np.array([[0.5, -1], [0.25, 2]], "float32")
    state = tensor((1, 2), variable=True, name="state")
    return net.model(net.op("RNN", net.input((1, 2)), weights, weights.T, [0.5, 0.0], state))
