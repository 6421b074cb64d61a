"""Formats times, sizes, counts and shapes for people."""

from collections.abc import Sequence

from tflrun.ir.types import STRING, DType


def duration(milliseconds: float) -> str:
    if milliseconds < 0.9995:
        return f"{milliseconds * 1000:.3g} us"
    return f"{milliseconds:.3g} ms" if milliseconds < 999.5 else f"{milliseconds / 1000:.2f} s"


def amount(number: float, unit: str = "") -> str:
    """Format a number with a decimal prefix, as in "3.47 M" or "14 kB"."""
    for prefix in ("", "k", "M", "G", "T"):
        if number < 999.5 or prefix == "T":
            break
        number /= 1000
    return f"{number:.3g} {prefix}{unit}".rstrip()


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def extents(shape: Sequence[int]) -> str:
    return f"[{', '.join('?' if extent < 0 else str(extent) for extent in shape)}]"


def type_name(dtype: DType) -> str:
    return "string" if dtype == STRING else str(dtype)
