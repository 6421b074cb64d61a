"""Operators that move blocks of pixels between space, depth and batch."""

import math

from tflrun.ir.builder import Builder
from tflrun.ir.graph import Node
from tflrun.ir.view import View
from tflrun.ops.movement.parts import pad_and_dilate
from tflrun.ops.operands import mismatch_error, zero_of
from tflrun.ops.primitives import in_primitives


@in_primitives("SPACE_TO_DEPTH")
def space_to_depth(build: Builder, node: Node, x: View) -> View:
    block, (batch, height, width, depth) = node.options["block_size"], x.shape
    if height % block or width % block:
        raise mismatch_error(
            node, f"{list(x.shape)} does not divide into blocks of {block} by {block}"
        )
    rows, columns = height // block, width // block
    x = build.reshape(x, (batch, rows, block, columns, block, depth))
    return build.reshape(x.transpose((0, 1, 3, 2, 4, 5)), (batch, rows, columns, block**2 * depth))


@in_primitives("DEPTH_TO_SPACE")
def depth_to_space(build: Builder, node: Node, x: View) -> View:
    block, (batch, rows, columns, channels) = node.options["block_size"], x.shape
    depth = channels // block**2
    x = build.reshape(x, (batch, rows, columns, block, block, depth)).transpose((0, 1, 3, 2, 4, 5))
    return build.reshape(x, (batch, rows * block, columns * block, depth))


def _geometry(
    build: Builder, node: Node, x: View, block_shape: View, amounts: View
) -> tuple[list[int], list[list[int]]]:
    """Return the block size and the two margins of every axis after the batch."""
    blocks, margins = build.integers(block_shape), build.value(amounts)
    if not 0 < len(blocks) < x.ndim or min(blocks) < 1:
        raise mismatch_error(node, f"blocks of {blocks} do not fit {list(x.shape)}", 1)
    if margins.shape != (len(blocks), 2) or (margins < 0).any():
        raise mismatch_error(
            node, f"the margins {margins.tolist()} do not fit blocks of {blocks}", 2
        )
    rest = x.ndim - 1 - len(blocks)
    return blocks + [1] * rest, margins.tolist() + [[0, 0]] * rest


def _blocks_first(axes: int) -> list[int]:
    """Return the order from (batch, cell, block, cell, block...) to (blocks, batch, cells)."""
    return [*range(2, 2 * axes + 1, 2), 0, *range(1, 2 * axes, 2)]


@in_primitives("SPACE_TO_BATCH_ND")
def space_to_batch(build: Builder, node: Node, x: View, block_shape: View, padding: View) -> View:
    blocks, margins = _geometry(build, node, x, block_shape, padding)
    x = pad_and_dilate(build, x, [(0, 0), *margins], zero_of(node))
    batch, *extents = x.shape
    if any(extent % block for extent, block in zip(extents, blocks, strict=True)):
        raise mismatch_error(
            node, f"the padded {list(x.shape)} does not divide into blocks of {blocks}", 1, 2
        )
    cells = [extent // block for extent, block in zip(extents, blocks, strict=True)]
    x = build.reshape(x, [batch, *(n for pair in zip(cells, blocks, strict=True) for n in pair)])
    x = x.transpose(_blocks_first(len(blocks)))
    return build.reshape(x, (math.prod(blocks) * batch, *cells))


@in_primitives("BATCH_TO_SPACE_ND")
def batch_to_space(build: Builder, node: Node, x: View, block_shape: View, crops: View) -> View:
    blocks, margins = _geometry(build, node, x, block_shape, crops)
    (batch, spare), cells = divmod(x.shape[0], math.prod(blocks)), x.shape[1:]
    extents = [cell * block for cell, block in zip(cells, blocks, strict=True)]
    cuts = [slice(low, n - high) for n, (low, high) in zip(extents, margins, strict=True)]
    if spare or any(cut.start > cut.stop for cut in cuts):
        raise mismatch_error(
            node, f"blocks of {blocks} cropped by {margins} do not fit {list(x.shape)}", 1, 2
        )
    order = _blocks_first(len(blocks))
    x = build.reshape(x, (*blocks, batch, *cells)).transpose(list(map(order.index, sorted(order))))
    return build.reshape(x, (batch, *extents)).slice(slice(None), *cuts)
