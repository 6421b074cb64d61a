"""Ways to damage a model, aimed at its structure. `draw` is a `random.Random`."""

import struct
from collections import defaultdict

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from tests.editing import pack, unpack

EDGES = [0, 1, 2, 3, -1, -2, 7, 255, 4096, 2**16, 2**24, 2**31 - 1, -(2**31)]
SMALL_CONSTANT = 64  # bytes: shapes, axes and paddings, but hardly any weights


def damaged(content, targets, draw):
    """Cut short, or with a few changes. `targets` is what `structure` gave for the content."""
    if draw.random() < 0.05:
        return content[: draw.randrange(len(content))]
    data = bytearray(content)
    for _ in range(draw.choice([1, 1, 1, 2, 3])):
        at = draw.choice(draw.choice(draw.choice(targets)))
        word, kind = min(at, len(data) - 4) & ~3, draw.randrange(5)
        if kind == 0:
            data[at] = draw.randrange(256)
        elif kind == 1:
            data[at] ^= 1 << draw.randrange(8)
        elif kind == 2:
            data[word] = (data[word] + draw.choice([-2, -1, 1, 2])) % 256
        else:
            struct.pack_into("<i", data, word, draw.choice(EDGES))
    return bytes(data)


def misled(content, draw):
    """A well-formed file with one wrong number. Most blind changes never get past the loader."""
    model = unpack(content)
    graph = draw.choice(model.subgraphs)
    operators, tensors = graph.operators or [], graph.tensors or []
    options = [op.builtinOptions or op.builtinOptions2 for op in operators]
    buffers = [
        b.data for b in model.buffers if b.data is not None and b.data.size in range(4, 68, 4)
    ]
    kinds = [
        [(part, "type") for part in tensors],
        [(part, "shape") for part in tensors],
        [(part, name) for part in operators for name in ("inputs", "outputs")],
        [(part, name) for part in options if part for name in vars(part)],
        [
            (t.quantization, name)
            for t in tensors
            if t.quantization
            for name in ("scale", "zeroPoint")
        ],
        [(data.view("int32"), None) for data in buffers],
    ]
    part, name = draw.choice(draw.choice([kind for kind in kinds if kind] or [[(graph, "name")]]))
    number = draw.choice([*EDGES, *range(len(tensors))])
    if name is None:
        part[draw.randrange(part.size)] = number
    elif isinstance(old := getattr(part, name), np.ndarray):
        new = old.tolist()
        at = draw.randrange(len(new) + 1)
        number = draw.choice([0, -1, 1e-38, 1e-12, 1e12, 1e38]) if name == "scale" else number
        new[at : at + draw.choice([0, 1, 1, 1])] = [number] * draw.choice([0, 1, 1, 1])
        setattr(part, name, new)
    elif isinstance(old, int | float):
        setattr(part, name, draw.randrange(23) if name == "type" else type(old)(number))
    try:
        return pack(model)
    except (TypeError, OverflowError, struct.error):  # the number does not fit its field
        return content


def structure(content):
    """For each kind of part that the model has, the ranges of bytes that hold one."""
    model, found = schema.Model.GetRootAs(content), defaultdict(list)
    base = np.frombuffer(content, np.uint8).ctypes.data

    def vectors(kind, *arrays):
        for array in arrays:
            if isinstance(array, np.ndarray) and array.size:
                start = array.ctypes.data - base
                found[kind].append(range(start, start + array.nbytes))

    def table(kind, part):
        at = getattr(part, "_tab", part).Pos
        layout = at - struct.unpack_from("<i", content, at)[0]
        layout_size, size = struct.unpack_from("<HH", content, layout)
        found["layouts"] += [range(layout, layout + layout_size), range(at, at + 4)]
        if size > 4:
            found[kind].append(range(at + 4, at + size))

    for part in (model, *_each(model, "OperatorCodes"), *_each(model, "SignatureDefs")):
        table("model", part)
    for buffer in _each(model, "Buffers"):
        if buffer.DataLength() <= SMALL_CONSTANT:
            vectors("constants", buffer.DataAsNumpy())
    for graph in _each(model, "Subgraphs"):
        table("model", graph)
        vectors("wiring", graph.InputsAsNumpy(), graph.OutputsAsNumpy())
        for tensor in _each(graph, "Tensors"):
            table("tensors", tensor)
            vectors("shapes", tensor.ShapeAsNumpy(), tensor.ShapeSignatureAsNumpy())
            if numbers := tensor.Quantization():
                vectors("quantization", numbers.ScaleAsNumpy(), numbers.ZeroPointAsNumpy())
            for level in _each(tensor.Sparsity(), "DimMetadata"):
                table("sparsity", level)
        for operator in _each(graph, "Operators"):
            table("operators", operator)
            vectors("wiring", operator.InputsAsNumpy(), operator.OutputsAsNumpy())
            vectors("custom options", operator.CustomOptionsAsNumpy())
            if options := operator.BuiltinOptions() or operator.BuiltinOptions2():
                table("options", options)
    return [[range(len(content))], *found.values()]


def _each(part, field):
    return map(getattr(part, field), range(getattr(part, f"{field}Length")())) if part else ()
