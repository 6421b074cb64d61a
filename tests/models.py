"""Builds a .tflite model in a few lines, and runs one in LiteRT.

net = Net()
x = net.input((1, 8), name="x")
y = net.op("ADD", x, np.ones(8, "float32"), fused_activation_function="RELU")
model = net.model(y)  # bytes, for tflrun.load or litert
"""

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter, OpResolverType

from test_models.opcases import writer
from test_models.opcases.ir import Graph, Op, Quant, Signature, Tensor

_ENUMS = {"fused_activation_function": schema.ActivationFunctionType, "padding": schema.Padding}


def tensor(shape=(), dtype="float32", *, scale=None, zero_point=0, axis=0, **fields):
    """`scale` is a number, or one for each channel along `axis`. `fields` are Tensor's own."""
    quant = None
    if scale is not None:
        quant = Quant(dtype, tuple(np.ravel(scale).tolist()), zero_point, axis)
    return Tensor(np.dtype(dtype), tuple(shape), quant=quant, **fields)


def constant(value, dtype=None, **fields):
    """Python's numbers become int32 or float32; arrays keep their type."""
    data = np.array(value, dtype, order="C")
    if dtype is None and not isinstance(value, np.ndarray | np.generic):
        data = data.astype({"i": "int32", "f": "float32"}.get(data.dtype.kind, data.dtype))
    return tensor(data.shape, data.dtype, value=data, const=True, **fields)


class Net:
    """One subgraph. Nothing is checked, so it builds malformed models too."""

    def __init__(self):
        self.graph = Graph()

    def input(self, shape, dtype="float32", **fields):
        self.graph.inputs.append(tensor(shape, dtype, **fields))
        return self.graph.inputs[-1]

    def op(self, name, /, *inputs, out=None, **options):
        """Adds an operator, and returns `out`: a tensor, a list of them, or just a shape.

        By default the output is like the first input. Inputs that are neither tensors nor None
        become constants. Options have the schema's snake_case names; activations and paddings may
        be strings, and a subgraph is the result of `returning`. An unknown name is a custom one.
        """
        inputs = [x if x is None or isinstance(x, Tensor) else constant(x) for x in inputs]
        if out is None or isinstance(out, tuple):
            like = inputs[0]
            out = Tensor(like.dtype, like.shape if out is None else out, quant=like.quant)
        for key, enum in _ENUMS.items():
            if isinstance(options.get(key), str):
                options[key] = getattr(enum, options[key])
        self.graph.ops.append(Op(name, inputs, out if isinstance(out, list) else [out], options))
        return out

    def returning(self, *outputs):
        self.graph.outputs = list(outputs)
        return self.graph

    def signature(self, inputs, outputs):
        """Names for this subgraph's inputs and outputs: two dicts of tensors."""
        self.graph.outputs = self.graph.outputs or list(outputs.values())
        return Signature(self.graph, inputs, outputs)

    def model(self, *outputs, signatures=None):
        """The file's bytes. `signatures` maps keys to `signature(...)` of this Net or of others."""
        return writer.serialize(self.returning(*outputs), signatures)


def litert(model, *inputs, kernels=OpResolverType.BUILTIN_REF):
    """The outputs of one run of a model's bytes in LiteRT, by default on its reference kernels."""
    interpreter = Interpreter(model_content=model, experimental_op_resolver_type=kernels)
    ports = interpreter.get_input_details()
    for port, array in zip(ports, inputs, strict=True):
        interpreter.resize_tensor_input(port["index"], np.shape(array))
    interpreter.allocate_tensors()
    for port, array in zip(ports, inputs, strict=True):
        interpreter.set_tensor(port["index"], array)
    interpreter.invoke()
    return [interpreter.get_tensor(port["index"]) for port in interpreter.get_output_details()]
