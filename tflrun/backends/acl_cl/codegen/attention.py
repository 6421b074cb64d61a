"""Specializes `attention.cl`, and generates the functions that `matrix_attention.cl` shares."""

import math

from tflrun.backends.acl_cl.codegen.expressions import literal, multiply_add
from tflrun.backends.acl_cl.codegen.functions import Function, Pointers, lane, lanes_for, stores_at
from tflrun.backends.acl_cl.codegen.routine import Routine, Tiling
from tflrun.backends.acl_cl.traits import Traits
from tflrun.backends.acl_cl.transforms.split_attention import PartialAttention
from tflrun.classes import dataclass
from tflrun.ir.attention import Attention
from tflrun.ir.expr import TRUE, Expr, constant, variable
from tflrun.ir.functions import equal
from tflrun.ir.index import Index, clamped, coordinate, unravel
from tflrun.ir.kernel import Kernel, Store
from tflrun.ir.layout import Layout
from tflrun.ir.types import FLOAT32, INT32, ceil_div
from tflrun.ir.view import View

_MOST_OWN_ELEMENTS = 32  # of a tile's keys, and of its values, in a work-item's registers


@dataclass(frozen=True)
class Heads:
    """An attention kernel as a batch of independent problems."""

    core: Attention

    @staticmethod
    def of(kernel: Kernel) -> "Heads":
        assert isinstance(kernel.core, Attention)
        return Heads(kernel.core)

    @property
    def batches(self) -> int:
        return math.prod(self.core.q.shape[:-2])

    @property
    def rows(self) -> int:
        return self.core.q.shape[-2]

    @property
    def keys(self) -> int:
        return self.core.k.shape[-2]

    @property
    def depth(self) -> int:
        return self.core.k.shape[-1]

    @property
    def width(self) -> int:
        return self.core.v.shape[-1]

    @property
    def keys_are_adjacent(self) -> bool:
        """Whether v has time as its last axis in memory."""
        return self.core.v.layout.strides[-2] == 1

    @property
    def batch(self) -> tuple[Index, ...]:
        return unravel(coordinate("batch", self.batches), self.core.q.shape[:-2])

    @property
    def row(self) -> Index:
        return coordinate("row", self.rows)

    def loader(
        self, pointers: Pointers, lanes: int, name: str, view: View | None, *at: Index
    ) -> str:
        """Emit `name`, which fills an array from a batch entry's matrix. Outside it gives zeros."""
        value = view.get((*self.batch, *at), 0).cast(FLOAT32) if view else constant(0, FLOAT32)
        return Function(pointers, lanes).filling(name, value)

    def bounds(self, pointers: Pointers) -> list[str]:
        """Emit `first_key` and `last_key`."""
        return [
            Function(pointers).returning(
                f"{name}_key(BUFFERS, int batch, int row)",
                view[(*self.batch, self.row)] if view else constant(otherwise, INT32),
            )
            for name, view, otherwise in (
                ("first", self.core.first, 0),
                ("last", self.core.last, self.keys - 1),
            )
        ]

    def is_own(self, store: Store) -> Expr:
        """Return whether a prologue's store is to this work-group's part of the keys or values.

        That part is the entry `batch`, from the key `first` to `last`. Every address is in some
        entry, and has a key that is at least 0.
        """
        views = [getattr(self.core, name) for name in self.core.operand_names]
        read = [view for view in views if view and view.buffer is store.buffer]
        if len(read) != 1 or not (read[0] is self.core.k or read[0] is self.core.v):
            return TRUE
        layout = read[0].layout
        (*outer, keys, depth), (*strides, down, across) = layout.shape, layout.strides
        entries = Layout(tuple(outer), tuple(strides)).reshaped((self.batches,))
        span = (keys - 1) * down + (depth - 1) * across + 1
        pitch = span if self.batches == 1 else entries.strides[0] if entries else 0
        if pitch < span or min(down, across) < 1:
            return TRUE
        at = clamped(store.address - layout.offset, 0, pitch * self.batches - 1)
        key = (at % pitch if down > across else at % pitch % across) // down
        first, last = (variable(name, INT32) for name in ("first", "last"))
        in_entry = equal(at // pitch, coordinate("batch", self.batches))
        return in_entry & (key >= first) & (key <= last)

    @property
    def parameters(self) -> dict[str, int | str]:
        score = f"(product) * {literal(self.core.scale, FLOAT32)}"
        if self.core.cap:
            score = f"tanh({score}) * {literal(self.core.cap, FLOAT32)}"
        return {"ROWS": self.rows, "KEYS": self.keys, "WIDTH": self.width, "SCORE(product)": score}


def _tile_keys(tiling: Tiling, threads: int) -> int:
    return max(threads // tiling["TEAM"], 4)


def _scratch_bytes(tiling: Tiling, threads: int) -> int:
    return 4 * tiling["TILE_ROWS"] * _tile_keys(tiling, threads) * (tiling["TEAM"] + 2)


def tilings(kernel: Kernel, traits: Traits) -> list[Tiling]:
    """Prefer the most rows that leave every unit work, and the longest tile that fits registers."""
    heads = Heads.of(kernel)
    most = min(max(heads.batches * heads.rows // traits.units, 1), heads.rows)
    rows = [n for n in ((8, 4, 2, 1) if traits.is_gpu else (2, 1)) if n <= most]
    teams = [1 << bit for bit in range(max(traits.threads // 4, 1).bit_length())]
    # On a large work-group, four work-items make a tile of 64 keys, and read whole sectors.
    least = max(max(heads.depth, heads.width) // _MOST_OWN_ELEMENTS, traits.threads // 64)
    teams = [team for team in teams if team >= least][:3] or teams[-1:]
    found: list[Tiling] = [{"TILE_ROWS": n, "TEAM": team} for n in rows for team in teams]
    fitting = [each for each in found if _scratch_bytes(each, traits.threads) <= traits.local_bytes]
    return fitting or found[-1:]


def routine(kernel: Kernel, tiling: Tiling, traits: Traits) -> Routine:
    heads, pointers = Heads.of(kernel), Pointers(kernel, kernel.operands)
    core, row, key = heads.core, heads.row, coordinate("key", heads.keys)
    lanes = lanes_for(heads.depth)
    depth = coordinate("chunk", heads.depth // lanes) * lanes + lane(lanes)
    quad = coordinate("quad", ceil_div(heads.keys, 4)) * 4 + lane(4)
    parts = core.parts if isinstance(core, PartialAttention) else 1
    part = [coordinate("part", parts)] if parts > 1 else []
    stores = stores_at(kernel, (*heads.batch, row, *part, coordinate("column", kernel.shape[-1])))
    bias = core.bias[(*heads.batch, row, key)] if core.bias else constant(0, FLOAT32)
    head = "BUFFERS, int batch"
    functions = [
        *heads.bounds(pointers),
        heads.loader(
            pointers, lanes, f"load_q({head}, int row, int chunk, float* out)", core.q, row, depth
        ),
        heads.loader(
            pointers, lanes, f"load_k({head}, int key, int chunk, float* out)", core.k, key, depth
        ),
        heads.loader(
            pointers,
            4,
            f"load_v({head}, int quad, int column, float* out)",
            core.v,
            quad,
            coordinate("column", heads.width),
        ),
        Function(pointers).returning(f"load_bias({head}, int row, int key)", bias),
        Function(pointers).finishing(
            "int batch, int row, int part, int column, const float* acc", stores
        ),
    ]
    column_items = min(1 << (heads.width - 1).bit_length(), traits.threads)
    parameters: dict[str, int | str] = {
        **heads.parameters,
        "LANES": lanes,
        "CHUNKS": heads.depth // lanes,
        "SLICES": min(traits.threads // column_items, _tile_keys(tiling, traits.threads) // 4),
        "ACROSS": int(not heads.keys_are_adjacent),
        "PARTS": parts,
        "MULTIPLY_ADD(x, w, acc)": multiply_add(FLOAT32, traits.has_fma),
        **tiling,
    }
    groups = heads.batches * ceil_div(heads.rows, tiling["TILE_ROWS"]) * parts
    scratch = _scratch_bytes(tiling, traits.threads)
    return Routine(
        kernel, "attention", parameters, functions, pointers, groups, traits.threads, scratch
    )
