"""Counts the threads that this process can keep busy."""

import os
from collections.abc import Iterator


def usable_cores(root: str = "") -> int:
    """Return how many physical cores the affinity mask and the cgroup quotas allow."""
    if hasattr(os, "sched_getaffinity"):
        allowed = os.sched_getaffinity(0)
    else:
        allowed = set(range(os.cpu_count() or 1))
    # Hardware threads of one core count once, since one of them can fill its vector units.
    siblings = "{}/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    cores = {_read(siblings.format(root, processor)) or processor for processor in allowed}
    return max(1, min([len(cores), *_quotas(root)]))


def _quotas(root: str) -> Iterator[int]:
    """Yield the quota, in whole cores, of this process's cgroup and of each one above it."""
    for membership in _read(f"{root}/proc/self/cgroup").splitlines():
        _, controllers, path = membership.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        files = ["cpu.cfs_quota_us", "cpu.cfs_period_us"] if controllers else ["cpu.max"]
        levels = path.rstrip("/").split("/")
        for depth in range(len(levels)):
            folder = f"{root}/sys/fs/cgroup/{controllers}{'/'.join(levels[: depth + 1])}"
            words = " ".join(_read(f"{folder}/{name}") for name in files).split()
            # No file, "max" and -1 all mean that there is no limit.
            if len(words) == 2 and all(word.isdigit() and int(word) for word in words):
                yield int(words[0]) // int(words[1])


def _read(path: str) -> str:
    try:
        with open(path, "rb", buffering=0) as file:
            return os.fsdecode(file.read())
    except OSError:
        return ""
