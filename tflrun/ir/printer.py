"""Prints graphs and segments as text, for `tflrun inspect --ir` and for debugging.

Operators have C's precedence, so `i1 >= 1 & i1 < 33` joins two comparisons.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import fields
from typing import NamedTuple

from tflrun.ir.blocks import basic_blocks
from tflrun.ir.buffer import Buffer
from tflrun.ir.expr import TRUE, Expr, walk
from tflrun.ir.graph import Graph, Module, Node, Tensor
from tflrun.ir.index import Index
from tflrun.ir.kernel import ACCUMULATOR, Jump, Kernel, Segment
from tflrun.ir.reduction import STEP, Reduction
from tflrun.ir.sequential import (
    POSITION,
    Assign,
    Block,
    If,
    Loop,
    SequentialKernel,
    Write,
    operands,
)
from tflrun.ir.sliding import Sliding
from tflrun.ir.types import STRING, DType
from tflrun.ir.view import Load, View

_CONDITIONAL, _OR, _XOR, _AND, _COMPARISON, _SHIFT, _SUM, _PRODUCT, _ATOM = range(9)
_INFIX = {
    "or": ("|", _OR), "xor": ("^", _XOR), "and": ("&", _AND),
    "lt": ("<", _COMPARISON), "le": ("<=", _COMPARISON),
    "eq": ("==", _COMPARISON), "ne": ("!=", _COMPARISON),
    "shl": ("<<", _SHIFT), "shr": (">>", _SHIFT),
    "add": ("+", _SUM), "sub": ("-", _SUM), "mul": ("*", _PRODUCT), "div": ("/", _PRODUCT),
}  # fmt: skip
_LONGEST_INLINED = 48  # characters; a longer subexpression gets a line of its own
_MOST_SHOWN = 6  # elements of a constant operand


def format_module(module: Module) -> str:
    return "\n".join(_graph_lines_of(module))


def format_segment(segment: Segment, title: str = "segment") -> str:
    return "\n".join(_SegmentPrinter(segment).lines(title))


def _graph_lines_of(module: Module) -> Iterator[str]:
    for index, graph in enumerate(module.graphs):
        yield from _GraphPrinter(graph).lines(index)


class _GraphPrinter:
    """Names a tensor `%` and its index in the file. One that a pass has made gets a suffix."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._names: dict[Tensor, str] = {}
        self._uses: Counter[int] = Counter()

    def lines(self, index: int) -> Iterator[str]:
        graph = self._graph
        yield f"subgraph {index} ({', '.join(map(self._declared, graph.inputs))}):"
        if graph.refusal:
            yield "  # cannot run"
            return
        for slot in graph.state:
            yield f"  state {self._declared(slot.before)}"
        for node in graph.nodes:
            results = ", ".join(map(self._declared, node.outputs))
            operands = [*map(self._operand, node.inputs), *_options(node)]
            note = ", noise-sensitive" * node.noise_sensitive + ", sparse input" * node.sparse_input
            note += ", dense weights" * node.dense_weights
            call = f"{ascii(node.op)[1:-1]}({', '.join(operands)})  # {node.index}{note}"
            yield f"  {results} = {call}" if results else f"  {call}"
        for slot in graph.state:
            yield f"  next {self._name(slot.before)} = {self._operand(slot.after)}"
        yield f"  return {', '.join(map(self._operand, graph.outputs))}"

    def _name(self, tensor: Tensor) -> str:
        if tensor not in self._names:
            earlier = self._uses[tensor.index]
            self._uses[tensor.index] += 1
            stem = "v" if tensor.index < 0 else tensor.index
            self._names[tensor] = f"%{stem}.{earlier}" if earlier else f"%{stem}"
        return self._names[tensor]

    def _declared(self, tensor: Tensor) -> str:
        return f"{self._name(tensor)}: {_tensor_type(tensor)}"

    def _operand(self, tensor: Tensor | None) -> str:
        if tensor is None:
            return "_"
        if tensor.data is None:
            return self._name(tensor)
        if tensor.data.size <= _MOST_SHOWN and tensor.dtype.kind in "biu":
            return str(tensor.data.tolist())
        return f"const {_tensor_type(tensor)}"


def _tensor_type(tensor: Tensor) -> str:
    extents = ("?" if axis in tensor.free_axes else n for axis, n in enumerate(tensor.shape))
    return _type(tensor.dtype, extents if tensor.has_rank else ["..."])


def _type(dtype: DType, extents: Iterable[object]) -> str:
    return f"{'string' if dtype == STRING else dtype}[{','.join(map(str, extents))}]"


def _options(node: Node) -> list[str]:
    """Return the nonzero options. `ascii` keeps a file's text from controlling a terminal."""
    return [f"{ascii(key)[1:-1]}={value!a}" for key, value in node.options.items() if value]


class _Text(NamedTuple):
    """A printed expression, with the precedence of its outermost operator."""

    text: str
    precedence: int = _ATOM

    def __str__(self) -> str:
        return self.text

    def operand(self, least: int) -> str:
        """Return the text, in parentheses if its precedence is below `least`."""
        return self.text if self.precedence >= least else f"({self.text})"


class _SegmentPrinter:
    """Names the buffers, which are flat, `in`, `out`, `c` (constant) or `t`, with a number."""

    def __init__(self, segment: Segment) -> None:
        self._segment = segment
        self._buffers = {view.buffer: f"out{n}" for n, view in enumerate(segment.outputs)}
        self._buffers |= {buffer: f"in{n}" for n, buffer in enumerate(segment.inputs)}
        self._counts: Counter[str] = Counter()
        self._texts: dict[Expr, _Text] = {}
        self._named = 0  # subexpressions, in the current kernel

    def lines(self, title: str) -> Iterator[str]:
        segment = self._segment
        inputs = [f"{self._buffer(b)}: {_type(b.dtype, [b.size])}" for b in segment.inputs]
        outputs = [f"{self._buffer(v.buffer)}: {_type(v.dtype, v.shape)}" for v in segment.outputs]
        yield f"{title} ({', '.join(inputs)}) -> ({', '.join(outputs)}):"
        for number, block in enumerate(basic_blocks(segment)):
            if number:
                yield from self._jump(number - 1, segment.jumps[number - 1])
                yield f"block {number}:"
            yield from self._kernels(block.kernels)

    def _jump(self, block: int, jump: Jump) -> Iterator[str]:
        for target, source in jump.moves:
            yield f"  {self._buffer(target)} = {self._buffer(source)}"
        if jump.distance != 1:
            condition = f" if {self._buffer(jump.condition)}" if jump.condition else ""
            yield f"  go to block {block + jump.distance}{condition}"

    def _kernels(self, kernels: Iterable[Kernel]) -> Iterator[str]:
        for kernel in kernels:
            new = [b for b in (*kernel.reads, *kernel.writes) if b not in self._buffers]
            label = f' "{kernel.label}"' if kernel.label not in ("", kernel.kind) else ""
            operators = ", ".join(f"{ascii(n.op)[1:-1]} {n.index}" for n in kernel.nodes)
            loops = ", ".join(f"i{a} < {n}" for a, n in enumerate(kernel.shape) if n > 1) or "once"
            yield f"  {kernel.kind}{label} for {loops}:" + (f"  # {operators}" if operators else "")
            if new:
                declared = (f"{self._buffer(b)}: {_type(b.dtype, [b.size])}" for b in new)
                yield f"    with {', '.join(declared)}"
            yield from (f"    {line}" for line in self._body(kernel))

    def _body(self, kernel: Kernel) -> Iterator[str]:
        if core := kernel.core:
            parts = (self._core_field(f.name, getattr(core, f.name)) for f in fields(core))
            yield f"acc = {kernel.kind}({', '.join(filter(None, parts))})"
        self._named = 0
        if isinstance(kernel, SequentialKernel):
            yield from self._statements(kernel.body)
            return
        yield from self._definitions(kernel.expressions)
        for store in kernel.stores:
            place = f"{self._buffer(store.buffer)}[{self._texts[store.address]}]"
            mask = "" if store.mask is TRUE else f" if {self._texts[store.mask]}"
            yield f"{place} = {self._texts[store.value]}{mask}"

    def _statements(self, block: Block) -> Iterator[str]:
        for statement in block:
            definitions = list(self._definitions(operands(statement)))
            text = self._texts[operands(statement)[-1]]
            match statement:
                case Assign(name, _):
                    yield from [*definitions, f"{name} = {text}"]
                case Write(buffer, address, _, extent):
                    lines = [
                        *definitions,
                        f"{self._buffer(buffer)}[{self._texts[address]}] = {text}",
                    ]
                    yield from _nested(f"for {POSITION} < {extent}", lines) if extent > 1 else lines
                case If(_, body):
                    yield from [*definitions, *_nested(f"if {text}", self._statements(body))]
                case Loop(counter, limit, _, condition, body):
                    test = [] if condition is TRUE else [*definitions, f"break unless {text}"]
                    yield from _nested(f"for {counter} < {limit}", [*test, *self._statements(body)])

    def _definitions(self, roots: Sequence[Expr]) -> Iterator[str]:
        """Put the text of each root in `_texts`, and yield the lines that name its parts."""
        self._texts = {}
        order = list(walk(roots))
        uses = Counter([*roots, *(arg for expr in order for arg in _operands(expr))])
        for expr in (expr for expr in order if uses[expr]):
            text = self._expression(expr)
            shared = uses[expr] > 1 and expr.args and not isinstance(expr, Index)
            if shared or isinstance(expr, Reduction) or len(text.text) > _LONGEST_INLINED:
                yield f"v{self._named} = {text}"
                text, self._named = _Text(f"v{self._named}"), self._named + 1
            self._texts[expr] = text

    def _core_field(self, name: str, value: object) -> str:
        if isinstance(value, View):
            layout = value.layout
            strides = "" if layout.is_dense else f" by {list(layout.strides)}"
            offset = f"+{layout.offset}" if layout.offset else ""
            return f"{name}={self._buffer(value.buffer)}{offset} as {list(value.shape)}{strides}"
        if isinstance(value, Sliding):
            plain = Sliding(value.output)
            names = [
                f.name for f in fields(value) if getattr(value, f.name) != getattr(plain, f.name)
            ]
            return ", ".join("{}={}x{}".format(key, *getattr(value, key)) for key in names)
        return f"{name}={value}" if name == "dtype" or value else ""

    def _expression(self, expr: Expr) -> _Text:
        args = [self._texts[arg] for arg in _operands(expr)]
        if isinstance(expr, Load):
            element = f"{self._buffer(expr.payload)}[{args[0]}]"
            if expr.mask is TRUE:
                return _Text(element)
            return _Text(f"{element} if {args[1].operand(_OR)} else 0", _CONDITIONAL)
        if isinstance(expr, Reduction):
            return _Text(f"reduce({expr.combine}, {STEP} < {expr.extent}, {args[0]})")
        if _is_bounds_check(expr):
            return _bounds_check(args, *expr.args[0].payload)
        match expr.op:
            case "constant" | "variable":
                return _Text(str(expr.payload).replace(ACCUMULATOR, "acc"))
            case "coordinate":
                return _Text(str(expr.payload[0]))
            case "linear":
                return _linear(args, *expr.payload)
            case "quotient" | "modulo":
                symbol = "//" if expr.op == "quotient" else "%"
                return _Text(f"{args[0].operand(_PRODUCT)} {symbol} {expr.payload}", _PRODUCT)
            case "bounded":
                return args[0]
            case "cast":
                return _Text(f"{expr.dtype}({args[0]})")
            case "add" if expr.args[1].op == "constant" and args[1].text.startswith("-"):
                return _infix("sub", args[0], _Text(args[1].text[1:]))
            case op if op in _INFIX:
                return _infix(op, *args)
        detail = [] if expr.payload is None else [expr.payload]
        return _Text(f"{expr.op}({', '.join(map(str, [*detail, *args]))})")

    def _buffer(self, buffer: Buffer) -> str:
        if buffer not in self._buffers:
            stem = "t" if buffer.data is None else "c"
            self._buffers[buffer] = f"{stem}{self._counts[stem]}"
            self._counts[stem] += 1
        return self._buffers[buffer]


def _nested(header: str, lines: Iterable[str]) -> list[str]:
    return [f"{header}:", *(f"  {line}" for line in lines)]


def _is_bounds_check(expr: Expr) -> bool:
    """Whether it is `sum of indices < 0`, the form that the IR gives a comparison of indices."""
    if expr.op != "lt":
        return False
    left, right = expr.args
    return left.op == "linear" and right.op == "constant" and not right.payload


def _operands(expr: Expr) -> Sequence[Expr]:
    """Return the subexpressions that its text contains. A bounds check rearranges its sum."""
    return expr.args[0].args if _is_bounds_check(expr) else expr.args


def _bounds_check(terms: Sequence[_Text], weights: Sequence[int], offset: int) -> _Text:
    """Print `sum(weight * term) + offset < 0` with the constant on the right."""
    if weights[0] > 0:
        return _Text(f"{_linear(terms, weights, 0)} < {-offset}", _COMPARISON)
    return _Text(f"{_linear(terms, [-w for w in weights], 0)} >= {offset + 1}", _COMPARISON)


def _linear(terms: Sequence[_Text], weights: Sequence[int], offset: int) -> _Text:
    """Print `sum(weight * term) + offset`."""
    text = ""
    for term, weight in zip(terms, weights, strict=True):
        factor = "" if abs(weight) == 1 else f"{abs(weight)}*"
        sign = (" - " if weight < 0 else " + ") if text else "-" * (weight < 0)
        text += sign + factor + term.operand(_ATOM if factor or sign == "-" else _PRODUCT)
    if offset:
        text += f" {'-' if offset < 0 else '+'} {abs(offset)}"
    return _Text(text, _SUM if offset or len(terms) > 1 else _PRODUCT)


def _infix(op: str, left: _Text, right: _Text) -> _Text:
    symbol, precedence = _INFIX[op]
    if precedence <= _AND:  # associative
        least = (precedence, precedence)
    elif precedence == _COMPARISON:
        least = (_SHIFT, _SHIFT)
    elif precedence == _SHIFT:  # `a + b >> 1` is right, but few readers are sure of it
        least = (_PRODUCT, _ATOM)
    else:  # the order of a float sum or product matters, so `a + (b + c)` keeps its parentheses
        least = (precedence, precedence + 1)
    return _Text(f"{left.operand(least[0])} {symbol} {right.operand(least[1])}", precedence)
