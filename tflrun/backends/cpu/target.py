"""What the compiler needs to know about a processor."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

Family = Literal["avx512", "avx2", "neon", "plain"]

CACHE_LINE = 64  # bytes
AMX_ROWS = 16  # in one of its registers; each is as long as a vector

_AVX2 = {"avx2", "fma", "f16c"}
_AVX512 = {*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl"}
_AMX = {"amx-tile", "amx-int8"}
_BYTE_DOT = {"avx512": "avx512vnni", "avx2": "avxvnni", "neon": "dotprod", "plain": None}


@dataclass(frozen=True)
class Target:
    """`plain` is 128-bit vectors, which LLVM splits up where a processor has none."""

    triple: str
    processor: str
    features: tuple[str, ...]  # as LLVM spells them: "+avx2", "-avx512f"
    family: Family
    byte_dot: bool  # whether one instruction sums four products of bytes
    amx: bool = False  # whether it also multiplies matrices of bytes
    cache_bytes: int = 1 << 20  # of the largest cache that a core has to itself

    @staticmethod
    def of(triple: str, processor: str, features: Collection[str]) -> Target:
        enabled = {feature[1:] for feature in features if feature[0] == "+"}
        family: Family = "plain"
        if triple.startswith(("aarch64", "arm64")):
            family = "neon"
        elif enabled >= _AVX2:
            family = "avx512" if enabled >= _AVX512 else "avx2"
        byte_dot = _BYTE_DOT[family] in enabled
        amx = family == "avx512" and byte_dot and enabled >= _AMX
        listed = tuple(sorted(features))
        return Target(triple, processor, listed, family, byte_dot, amx, _cache_bytes())

    @property
    def vector_bytes(self) -> int:
        return {"avx512": 64, "avx2": 32}.get(self.family, 16)

    @property
    def registers(self) -> int:
        return 32 if self.family in ("avx512", "neon") else 16

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def is_avx(self) -> bool:
        return self.family in ("avx512", "avx2")

    def __str__(self) -> str:
        name = {"avx512": "AVX-512", "avx2": "AVX2", "neon": "NEON"}.get(self.family, "plain")
        dot = (" with VNNI" if self.is_avx else " with dot products") if self.byte_dot else ""
        return f"{self.processor} ({name}{dot}{' and AMX' * self.amx})"


def _cache_bytes() -> int:
    try:
        size = Path("/sys/devices/system/cpu/cpu0/cache/index2/size").read_text()
        return min(max(int(size.strip().removesuffix("K")) << 10, 1 << 18), 1 << 21)
    except (OSError, ValueError):
        return Target.cache_bytes
