"""Free sizes as data, which a stored plan holds and each run evaluates. `sizes.py` makes them."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

Monomial = tuple[int, ...]  # the numbers of the atoms that are multiplied
Polynomial = tuple[tuple[Monomial, int], ...]  # each with its coefficient
Pattern = tuple[int | str, ...]  # numbers, among which a parameter is its own number as text


class SizeFormulas(NamedTuple):
    # Each atom is a parameter's number, or a numerator and a divisor in the atoms before it.
    atoms: tuple[int | tuple[Polynomial, Polynomial], ...]
    results: tuple[Polynomial, ...]

    def compiled(self) -> Callable[[Sequence[int]], list[int]]:
        """Return a function from the parameters to the results.

        It is generated as Python source, which runs ten times as fast as a walk over the terms.
        Only integers go into that source.
        """
        lines = ["def results(parameters):"]
        for number, atom in enumerate(self.atoms):
            if isinstance(atom, int):
                lines.append(f"a{number} = parameters[{atom:d}]")
            else:  # a divisor is 0 only at lengths that fail a condition
                lines.append(f"a{number} = ({_source(atom[0])}) // ({_source(atom[1])} or 1)")
        lines.append(f"return [{', '.join(map(_source, self.results))}]")
        defined: dict[str, Callable[[Sequence[int]], list[int]]] = {}
        exec("\n ".join(lines), {}, defined)
        return defined["results"]


def _source(terms: Polynomial) -> str:
    return " + ".join("*".join([f"{c:d}", *(f"a{atom:d}" for atom in m)]) for m, c in terms)
