"""Groups phases into launches.

Where the device allows it, consecutive small phases share a persistent launch, with barriers
between them. One launch for all would run fastest, but each launch is a program, and programs are
built in parallel. So the phases are cut into a few launches that take equally long to compile.
Each cut adds about two phases' time to every run.
"""

from collections.abc import Iterator, Mapping, Sequence

from tflrun.backends.acl_cl.codegen.routine import Routine
from tflrun.backends.acl_cl.schedule import Phase
from tflrun.backends.acl_cl.traits import WARP

_PHASES_PER_CUT, _MOST_CUTS = 32, 6  # unless the launches would pass `_MOST_COST`
# A launch's cost to compile, in small routines. NVIDIA's compiler takes about 0.1 s for each.
_LEAST_COST, _LEAST_COST_ONCE = 15.0, 6.0  # a cheaper launch is not worth cutting
_LEAST_SAVING = 1.0  # for which every run takes one more launch
_MOST_COST = 26.0  # on average

Part = tuple[Sequence[Phase], bool]  # phases that stay together, and if they may join the last ones


def group_into_launches(
    phases: Sequence[Phase], persistent: bool, for_workers: int = 0
) -> list[list[Phase]]:
    """Group phases by launch. Without `persistent`, each has its own.

    A program that runs once is cut `for_workers`: only the time to compile counts, and that many
    processes help this one.

    A loop lies within one launch, or else is whole launches, which the host repeats. The equal
    layers of a deep model stay together, since dividing a layer would take a cut in each of them.
    """
    parts = list(_indivisible_parts(phases, persistent))
    costs = {r.name: _cost(r) for phase in phases if not phase.large for r in phase.routines}
    total = sum(costs.values())

    def least_limit(launches: int) -> float:
        limit = total / max(launches, 1)
        while len(_filled(parts, costs, limit)) > launches:
            limit *= 1.03
        return limit

    uncut = sum(not may_join for _, may_join in parts)
    cuts = for_workers or min(len(phases) // _PHASES_PER_CUT, _MOST_CUTS)
    quickest = least_limit(uncut + max(cuts, int(total / _MOST_COST)))
    enough = _LEAST_COST_ONCE if for_workers else max(quickest + _LEAST_SAVING, _LEAST_COST)
    needed = len(_filled(parts, costs, max(quickest, enough)))
    return _filled(parts, costs, least_limit(needed))


def _cost(routine: Routine) -> float:
    """Estimate the time to compile a routine, which grows with what it unrolls."""
    if routine.template == "cascade":
        return 1.3 + int(routine.parameters["DEPTH"]) * routine.tiling["CHANNEL_TILES"] / 500
    outputs = routine.kernel.size / (routine.groups * routine.threads)
    return (0.4 if routine.template == "map" else 1) + min(outputs / 32, 1)


def _filled(parts: Sequence[Part], costs: Mapping[str, float], limit: float) -> list[list[Phase]]:
    """Add parts to a launch for as long as its distinct routines cost at most `limit`."""
    launches: list[list[Phase]] = []
    held: dict[str, float] = {}
    for part, may_join in parts:
        own = {name: costs.get(name, 0) for phase in part for name in phase.names}
        if may_join and (own.keys() <= held.keys() or sum((held | own).values()) <= limit):
            launches[-1] += part
            held |= own
        else:
            launches.append(list(part))
            held = own
    return launches


def _indivisible_parts(phases: Sequence[Phase], persistent: bool) -> Iterator[Part]:
    """Yield each loop that a launch can hold, and each other phase."""
    ends = {n + 1 - phase.loop.length: n + 1 for n, phase in enumerate(phases) if phase.loop}
    start, is_open = 0, False
    while start < len(phases):
        part = phases[start : ends.get(start, start + 1)]
        fits = persistent and not any(p.large or p.threads != part[0].threads for p in part)
        fits &= part[0].threads >= 2 * WARP  # one arrives at a barrier, and one polls it
        if fits:
            yield part, is_open and phases[start - 1].threads == part[0].threads
        else:
            yield from (([phase], False) for phase in part)
        start, is_open = start + len(part), fits
