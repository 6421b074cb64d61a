"""Writes random graphs as case folders, for `tflrun test`."""

from __future__ import annotations

import argparse
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

from .cases import write_case


def main() -> None:
    parser = argparse.ArgumentParser(prog=f"python -m {__package__}", description=__doc__)
    parser.add_argument("--seed", type=int, required=True, metavar="S")
    parser.add_argument("--count", type=int, required=True, metavar="N")
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="new or empty")
    parser.add_argument("--first", type=int, default=0, metavar="K", help="start at graph K")
    parser.add_argument("--jobs", type=int, metavar="J", help="default: one for each core")
    args = parser.parse_args()
    if (
        min(args.seed, args.first) < 0
        or args.count < 1
        or (args.jobs is not None and args.jobs < 1)
    ):
        parser.error("--seed and --first must be at least 0, and --count and --jobs at least 1")
    if args.out.exists() and (not args.out.is_dir() or any(args.out.iterdir())):
        parser.error(f"{args.out} must be a new or empty folder, so that suites never mix")

    numbers = range(args.first, args.first + args.count)
    with ProcessPoolExecutor(args.jobs) as pool:
        written = pool.map(partial(write_case, args.out, args.seed), numbers)
        redraws = Counter(reason for reasons in written for reason in reasons)
    print(f"{args.count} graphs, {redraws.total()} redraws")
    for reason, count in redraws.most_common():
        print(f"{count:6}  {reason}")


if __name__ == "__main__":
    main()
