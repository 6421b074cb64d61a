"""Emits loops and branches, as kernels with jumps between them.

A body is lowered by a builder of its own, from `nested`, and then spliced into the enclosing one.
"""

import operator
from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import replace
from functools import reduce

from tflrun.ir.builder import Builder, Check
from tflrun.ir.index import Index, clamped, coordinates
from tflrun.ir.kernel import Jump, Kernel, Store, Watch
from tflrun.ir.types import INT32
from tflrun.ir.view import View


def nested(build: Builder) -> Builder:
    """Return an empty builder for a loop's body or a branch."""
    return replace(build, kernels=[], checks=[], jumps=[], counts={})


def splice(build: Builder, inner: Builder) -> None:
    """Append all that another builder has emitted."""
    build.jumps += [jump.shifted(len(build.kernels)) for jump in inner.jumps]
    build.kernels += inner.kernels
    build.checks += inner.checks


def variable(build: Builder, initial: View) -> View:
    """Copy a view, even a constant, to a new buffer that later blocks may overwrite."""
    result = View.new(initial.shape, initial.dtype)
    _assign(build, result, initial)
    return result


def all_passed(build: Builder, condition: View, checks: Sequence[Check]) -> View:
    """Return a scalar that is true if the condition holds and no check has failed."""
    terms = [build.reshape(condition, ()), *(check.passed for check in checks)]
    return build.apply(lambda *each: reduce(operator.and_, each), *terms) if checks else terms[0]


def loop(
    build: Builder,
    body: Builder,
    updates: Sequence[tuple[View, View]],
    enters: View,
    continues: View,
    repeats: int = 1,
    watch: Watch | None = None,
) -> None:
    """Emit `if enters: do body while continues`. A check that fails in the body ends the loop.

    Each of `updates` is a `variable` and the value that an iteration leaves in it.
    """
    moves = tuple(
        (old.buffer, _stored(body, new).buffer) for old, new in updates if old.size and old != new
    )
    again = _stored(body, all_passed(body, continues, body.checks)).buffer
    if enters.data is not None and enters.data.all():
        _jump(build)
    else:
        _skip_unless(build, enters, len(body.jumps) + 1, body.checks)
    splice(build, body)
    build.jumps.append(Jump(len(build.kernels), -len(body.jumps), again, moves, repeats, watch))


def branch(
    build: Builder, condition: View, *arms: tuple[Builder, Sequence[View]]
) -> Sequence[View]:
    """Emit a choice between two arms, each a builder and its results, which agree in shape."""
    (then, values), (otherwise, _) = arms
    results = [View.new(view.shape, view.dtype) for view in values]
    for arm, views in arms:
        for result, view in zip(results, views, strict=True):
            _assign(arm, result, view)
    _skip_unless(build, condition, len(then.jumps) + 1, [*then.checks, *otherwise.checks])
    splice(build, then)
    _jump(build, skipped=len(otherwise.jumps) + 1)
    splice(build, otherwise)
    _jump(build)
    return results


def counted_loop(
    build: Builder,
    count: int,
    initial: Sequence[View],
    iterate: Callable[[Index, list[View]], Sequence[View]],
) -> list[View]:
    """Emit `state = iterate(i, state)` for each i below `count`; return the last state.

    `count` must be positive. Unlike other bodies, this one is emitted with `build` itself.
    """
    counter, *state = (variable(build, view) for view in (View.of(0, INT32), *initial))
    outer, build.kernels, build.checks, build.jumps = copy(build), [], [], []
    updated = iterate(clamped(counter[()], 0, count - 1), state)
    following = build.apply(lambda i: i + 1, counter)
    continues = build.apply(lambda i: i < count, following)
    updates = list(zip((counter, *state), (following, *updated), strict=True))
    loop(outer, build, updates, View.of(True), continues, repeats=count)
    build.kernels, build.checks, build.jumps = outer.kernels, outer.checks, outer.jumps
    return state


def write_slice(build: Builder, target: View, axis: int, index: Index, value: View) -> None:
    """Store `value` at one index along an axis of `target`, which has that axis in addition."""
    if value.size:
        at = coordinates(value.shape)
        address = target.layout.address((*at[:axis], index, *at[axis:]))
        _emit(build, value, Store(target.buffer, address, value[at]))


def _assign(build: Builder, target: View, value: View) -> None:
    if value.size:
        at = coordinates(value.shape)
        _emit(build, value, Store(target.buffer, target.layout.address(at), value[at]))


def _emit(build: Builder, value: View, store: Store) -> None:
    build.kernels.append(Kernel(value.shape, (store,), nodes=(build.node,)))


def _stored(build: Builder, view: View) -> View:
    """Return the view as a whole buffer that this builder writes, for a jump to read.

    No jump then reads a variable that one of its own moves overwrites.
    """
    whole = view.layout.is_dense and view.size == view.buffer.size
    own = any(view.buffer in kernel.writes for kernel in reversed(build.kernels))
    return view if whole and own else variable(build, view)


def _skip_unless(build: Builder, condition: View, skipped: int, checks: Sequence[Check]) -> None:
    """Jump over blocks unless a condition holds. The checks in them pass if they never run."""
    for check in checks:
        _assign(build, check.passed, View.of(True))
    skips = _stored(build, build.apply(operator.invert, condition))
    build.jumps.append(Jump(len(build.kernels), skipped + 1, skips.buffer))


def _jump(build: Builder, skipped: int = 0) -> None:
    """End a basic block, and always jump over this many more."""
    build.jumps.append(Jump(len(build.kernels), skipped + 1))
