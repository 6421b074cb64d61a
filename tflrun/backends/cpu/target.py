"""What the compiler needs to know about a processor."""

from __future__ import annotations

from collections.abc import Collection
from typing import Literal, NamedTuple

Family = Literal["avx512", "avx2", "neon", "plain"]

CACHE_LINE = 64  # bytes
AMX_ROWS = 16  # in a tile register; each row is as long as a vector

_AVX2 = {"avx2", "fma", "f16c"}
_AVX512 = {*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl"}
_AMX = {"amx-tile", "amx-int8"}
_BYTE_DOT = {"avx512": "avx512vnni", "avx2": "avxvnni", "neon": "dotprod", "plain": None}


class Target(NamedTuple):
    """A processor. The family `plain` has 128-bit vectors, which LLVM scalarizes if it must."""

    triple: str
    processor: str
    features: tuple[str, ...]  # in LLVM's notation: "+avx2", "-avx512f"
    family: Family
    byte_dot: bool  # whether one instruction sums four products of bytes
    amx: bool = False  # whether it has AMX, which multiplies matrices of bytes
    cache_bytes: int = 1 << 20  # the size of a core's largest private cache
    l1_bytes: int = 32 << 10
    llvmlite: str = ""  # its version, so that a cache key made from a target covers that too
    compact: bool = False  # whether to write short code, as `compact.py` explains

    @staticmethod
    def of(triple: str, processor: str, features: Collection[str]) -> Target:
        """Classify a processor by its LLVM features."""
        enabled = {feature[1:] for feature in features if feature[0] == "+"}
        family: Family = "plain"
        if triple.startswith(("aarch64", "arm64")):
            family = "neon"
        elif enabled >= _AVX2:
            family = "avx512" if enabled >= _AVX512 else "avx2"
        byte_dot = _BYTE_DOT[family] in enabled
        amx = family == "avx512" and byte_dot and enabled >= _AMX
        return Target(triple, processor, tuple(sorted(features)), family, byte_dot, amx)

    @property
    def vector_bytes(self) -> int:
        return {"avx512": 64, "avx2": 32}.get(self.family, 16)

    @property
    def registers(self) -> int:
        return 32 if self.family in ("avx512", "neon") else 16

    @property
    def has_adders(self) -> bool:
        """Whether it is known to add two vectors in a cycle while it multiplies two others."""
        return self.family == "avx512" and self.processor == "znver5"

    @property
    def has_mesh(self) -> bool:
        """Whether it is probably one of Intel's servers, on which even two cores are far apart."""
        return self.family == "avx512" and not self.processor.startswith("znver")

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def is_avx(self) -> bool:
        return self.family in ("avx512", "avx2")

    @property
    def is_prelinked(self) -> bool:
        """Whether its code is linked at compile time, so that loading it does not need LLVM."""
        return self.is_x86 and "-linux" in self.triple

    def __str__(self) -> str:
        name = {"avx512": "AVX-512", "avx2": "AVX2", "neon": "NEON"}.get(self.family, "plain")
        dot = (" with VNNI" if self.is_avx else " with dot products") if self.byte_dot else ""
        return f"{self.processor} ({name}{dot}{' and AMX' * self.amx})"
