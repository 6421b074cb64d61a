"""Emits the scalar operations that remain after `legalize`, on any number of lanes."""

from collections.abc import Sequence

from tflrun.backends.cpu.llvm.access import any_lane
from tflrun.backends.cpu.llvm.native import PATCHED
from tflrun.backends.cpu.llvm.routine import Frame, element_of
from tflrun.backends.cpu.llvm.writer import Value, literal
from tflrun.ir.types import BOOL, FLOAT16, FLOAT32, DType

# For signed integers, unsigned ones (and bools), and floats.
_INSTRUCTIONS = {
    "add": ("add", "add", "fadd"),
    "sub": ("sub", "sub", "fsub"),
    "mul": ("mul", "mul", "fmul"),
    "div": ("sdiv", "udiv", "fdiv"),
    "rem": ("srem", "urem", "frem"),
    "and": ("and", "and"),
    "or": ("or", "or"),
    "xor": ("xor", "xor"),
    "shl": ("shl", "shl"),
    "shr": ("ashr", "lshr"),
    "lt": ("icmp slt", "icmp ult", "fcmp olt"),
    "le": ("icmp sle", "icmp ule", "fcmp ole"),
    "eq": ("icmp eq", "icmp eq", "fcmp oeq"),
    "ne": ("icmp ne", "icmp ne", "fcmp une"),
}
_ON_BOOLS = {"add": "or", "max": "or", "mul": "and", "min": "and"}
_CURRENT_ROUNDING = literal(4, "i32")
_FLOAT_INTRINSICS = {
    "abs": "fabs",
    "ceil": "ceil",
    "copysign": "copysign",
    "floor": "floor",
    "fma": "fmuladd",
    "rint": "rint",
    "sqrt": "sqrt",
    "trunc": "trunc",
}


def register_of(dtype: DType) -> str:
    """Return a type's LLVM name in a register."""
    return "i1" if dtype == BOOL else element_of(dtype)


def emit_operation(code: Frame, op: str, dtype: DType, args: Sequence[Value]) -> Value:
    """Emit one operation, whose operands have the type `dtype`."""
    kind, x = "iuf".index("u" if dtype == BOOL else dtype.kind), args[0]
    op = _ON_BOOLS.get(op, op) if dtype == BOOL else op
    if op in _INSTRUCTIONS:
        return code.binary(_INSTRUCTIONS[op][kind], *args)
    if op == "where":
        return code.select(*args)
    if dtype.kind == "f":
        return _on_floats(code, op, args)
    match op:
        case "min" | "max":
            return code.intrinsic("su"[kind] + op, *args)
        case "neg":
            return code.binary("sub", literal(0, x.element), x)
        case "not":
            return code.binary("xor", x, 1 if dtype == BOOL else -1)
        case "abs" if dtype.kind == "i":
            return code.call(f"llvm.abs.{x.mangled}", x, x, literal(0, "i1"))
        case "clz":
            return code.call(f"llvm.ctlz.{x.mangled}", x, x, literal(0, "i1"))
        case "wide_product":
            return _wide_product(code, *args)
        case "abs" | "floor" | "ceil" | "rint":
            return x
    raise NotImplementedError(f"{op} on {dtype}")


def convert(code: Frame, x: Value, source: DType, dtype: DType) -> Value:
    """Emit a cast. A float must fit its integer type, and float16 pairs only with float32."""
    element, signed = register_of(dtype), source.kind == "i"
    if source == FLOAT16:
        return code.convert("fpext", code.convert("bitcast", x, "half"), element)
    if dtype == FLOAT16:
        assert source == FLOAT32
        return code.convert("bitcast", code.convert("fptrunc", x, "half"), element)
    if dtype == BOOL:
        return emit_operation(code, "ne", source, [x, literal(0, x.element)])
    widens = source == BOOL or source.itemsize < dtype.itemsize
    if source.kind == "f" and dtype.kind == "f":
        return code.convert("fpext" if widens else "fptrunc", x, element)
    if source.kind == "f":
        return code.convert("fptosi" if dtype.kind == "i" else "fptoui", x, element)
    if dtype.kind == "f":
        return code.convert("sitofp" if signed else "uitofp", x, element)
    return code.convert(("sext" if signed else "zext") if widens else "trunc", x, element)


def _on_floats(code: Frame, op: str, args: Sequence[Value]) -> Value:
    x = args[0]
    if op in _FLOAT_INTRINSICS:
        return code.intrinsic(_FLOAT_INTRINSICS[op], *args)
    if op == "neg":
        return code.pure(x.element, x.lanes, f"fneg {x}", x)
    if op in ("min", "max"):
        return _extreme(code, op, *args)
    if op.startswith(PATCHED):
        usual, rare, *args = args
        return code.select(rare, _from_libm(code, op.removeprefix(PATCHED), args, rare), usual)
    return _from_libm(code, op + "f" * (x.element == "float"), args)


def _extreme(code: Frame, op: str, a: Value, b: Value) -> Value:
    """Emit a minimum or maximum that propagates NaN.

    x86 propagates it only from the second operand, which is enough if the first is a number.
    """
    if code.target.family == "neon":
        return code.intrinsic(f"{op}imum", a, b)
    a, b = (b, a) if b.is_literal else (a, b)
    chosen = first_if_beyond(code, op, a, b)
    if a.is_literal and not a.name.startswith(("0x7ff8", "0xfff8")):
        return chosen
    return code.select(code.binary("fcmp uno", a, a), a, chosen)


def first_if_beyond(code: Frame, op: str, a: Value, b: Value) -> Value:
    """Return `a if a < b else b` for "min", and `a if a > b else b` for "max"."""
    a, b = code.broadcast(a, b)
    # LLVM would find these instructions itself, but more slowly.
    if a.type == "<16 x float>" and code.target.family == "avx512":
        return code.call(f"llvm.x86.avx512.{op}.ps.512", a, a, b, _CURRENT_ROUNDING)
    if a.type == "<8 x float>" and code.target.is_avx:
        return code.call(f"llvm.x86.avx.{op}.ps.256", a, a, b)
    return code.select(code.binary("fcmp olt" if op == "min" else "fcmp ogt", a, b), a, b)


def _from_libm(code: Frame, name: str, args: Sequence[Value], needed: Value | None = None) -> Value:
    """Call a function of the C library for each lane, unless no lane is `needed`."""
    args = code.broadcast(*args)
    result, lanes = args[0], args[0].lanes
    if lanes == 1:
        return code.call(name, result, *args)
    count = code.select(any_lane(code, needed), literal(lanes), literal(0)) if needed else lanes
    depth = max(value.depth for value in (*args, needed or result))
    with code.outside(depth), code.loop(0, count, [result], may_be_empty=bool(needed)) as loop:
        lane = code.materialize(loop.index)
        picked = [code.here(a.element, 1, f"extractelement {a}, {lane}") for a in args]
        one = code.call(name, picked[0], *picked)
        text = f"insertelement {loop.carried[0]}, {one}, {lane}"
        loop.carried = [code.here(result.element, result.lanes, text)]
    return loop.carried[0]


def _wide_product(code: Frame, a: Value, b: Value, addend: Value, shift: Value) -> Value:
    """Emit int32((int64(a) * b + addend) >> shift), for a literal shift of at most 32.

    x86 multiplies the even lanes into 64-bit pairs. Two such products, for the even and the odd
    lanes, and one blend need no shuffle across the vector.
    """
    a, b, addend = code.broadcast(a, b, addend)
    lanes, count = a.lanes, int(shift.name)
    if not code.target.is_avx or lanes % 2 or lanes < 4:
        product = code.binary("mul", *(code.convert("sext", v, "i64") for v in (a, b)))
        total = code.binary("ashr", code.binary("add", product, addend), count)
        return code.convert("trunc", total, "i32")

    def widened(x: Value, parity: int) -> Value:
        moved = code.shuffle(x, [lane | parity for lane in range(lanes)]) if parity else x
        pairs = code.convert("bitcast", moved, "i64", lanes // 2)
        # Instruction selection must see the sign extension, so it stays in the product's block.
        high = code.in_this_block("i64", pairs.lanes, f"shl {pairs.typed}, splat (i64 32)")
        return code.binary("ashr", high, 32)

    halves = []
    for parity in (0, 1):
        product = code.binary("mul", widened(a, parity), widened(b, parity))
        total = code.binary("add", product, code.shuffle(addend, range(parity, lanes, 2)))
        if count < 32:
            total = code.binary(*(("shl", total, 32 - count) if parity else ("lshr", total, count)))
        halves.append(code.convert("bitcast", total, "i32", lanes))
    picks = [lanes + lane if lane % 2 else lane + (count == 32) for lane in range(lanes)]
    return code.shuffle(halves[0], picks, halves[1])
