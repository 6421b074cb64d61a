"""A pool of native threads that never enter the interpreter. Their code is in pool.ll.

The pool uses CPython's portable threads and locks, which need no GIL. It serves one run at a time,
sleeps when idle, and lasts as long as the process.
"""

import ctypes
import functools
import os
import sys
from collections import defaultdict
from collections.abc import Callable
from ctypes import c_int, c_int64, c_size_t, c_void_p
from typing import Any, NamedTuple

from tflrun.backends.cpu.host import host_target, import_jit
from tflrun.backends.cpu.runtime.library import FORMAT, Library
from tflrun.cache import DiskCache, cache_key
from tflrun.errors import BackendError
from tflrun.forking import postponing_forks

FLUSHING = 0x8040  # MXCSR's flush-to-zero and denormals-are-zero
_LINE = 128  # bytes between words that different threads write
_idle: dict[int, list[int]] = defaultdict(list)  # the addresses of free pools, by their size

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_idle.clear)  # a child has none of its parent's threads


class _Worker(ctypes.Structure):
    """Mirrors %Worker in pool.ll. Only native code uses the fields named `native`."""

    _fields_ = (
        ("native", c_int64 * 17),
        ("lock", c_void_p),
        ("pool", c_void_p),
        ("number", c_int64),
        ("padding", c_int64 * 12),
    )


class _Pool(ctypes.Structure):
    _fields_ = (
        ("native", c_int64 * 16),
        ("workers", c_int64),
        ("acquire", c_void_p),
        ("release", c_void_p),
        ("yield_core", c_void_p),
        ("padding", c_int64 * 12),
    )


class Dispatcher(NamedTuple):
    """The functions that pool.ll and bound_call.ll export."""

    run: Callable[..., int | None]
    follow: Callable[..., int | None]
    serve: int  # an address
    bound_call: int  # an address


def run_phases(threads: int, cells: int, first: int, end: int) -> int | None:
    """Run the phases between two addresses of a call table, in one call without the GIL.

    If a jump pauses the run, return its address.
    """
    run = load_dispatcher().run
    if threads == 1:
        return run(None, cells, first, end)
    idle = _idle[threads]
    try:
        pool = idle.pop()
    except IndexError:
        pool = _start_pool(threads)
    try:
        return run(pool, cells, first, end)
    finally:
        idle.append(pool)


def bind_phases(threads: int, cells: int, first: int, end: int) -> Callable[[], int | None]:
    """Return `run_phases` with these arguments. For one thread, no Python runs in the call."""
    if threads == 1:
        return functools.partial(load_dispatcher().run, *map(c_void_p, (None, cells, first, end)))
    return functools.partial(run_phases, threads, cells, first, end)


@functools.cache
@postponing_forks()
def load_dispatcher() -> Dispatcher:
    """Load pool.ll and bound_call.ll, compiling them if need be."""
    target = host_target()
    pause = ""
    if target.family == "neon":
        pause = "call void @llvm.aarch64.isb(i32 15)"
    elif target.is_x86:
        pause = "call void @llvm.x86.sse2.pause()"
    source = read_source("pool.ll").replace("  PAUSE", pause).replace("FLUSHING", str(FLUSHING))
    if not target.is_x86:
        source = source.replace("call void @llvm.x86.sse.", "; ")
    source += read_source("bound_call.ll").replace("[HEADER", f"[{object.__basicsize__}")
    library = load_library(source)
    return Dispatcher(
        ctypes.CFUNCTYPE(c_void_p, *[c_void_p] * 4)(library.address("run")),
        ctypes.CFUNCTYPE(c_void_p, *[c_void_p] * 2)(library.address("follow")),
        library.address("serve"),
        library.address("bound_call"),
    )


@postponing_forks()
def load_library(source: str) -> Library:
    """Load hand-written LLVM IR for the rest of the process's life, compiling it if need be."""
    target = host_target()
    cache, key = DiskCache("cpu"), cache_key(source, repr(target), FORMAT)
    code = cache.get(key)
    if code is None:
        jit = import_jit()
        cache.put(key, code := jit.link([jit.assemble(source, target)], target))
    library = Library(code)
    library.keep_forever()
    return library


def read_source(name: str) -> str:
    with open(os.path.join(os.path.dirname(__file__), name), "rb") as file:
        return file.read().decode()


def _start_pool(threads: int) -> int:
    """Start a pool and return its address. If a thread cannot start, the others steal its tasks."""
    size = ctypes.sizeof(_Pool) + threads * ctypes.sizeof(_Worker)
    memory = _python("PyMem_RawCalloc", c_void_p, c_size_t, c_size_t)(size + _LINE, 1)
    if not memory:
        raise BackendError(f"there is no memory for {threads} threads")
    address: int = memory + -memory % _LINE
    pool = _Pool.from_address(address)
    acquire = _python("PyThread_acquire_lock", c_int, c_void_p, c_int)
    pool.workers = threads
    pool.acquire = ctypes.cast(acquire, c_void_p)
    pool.release = ctypes.cast(ctypes.pythonapi.PyThread_release_lock, c_void_p)
    if sys.platform == "win32":
        pool.yield_core = ctypes.cast(ctypes.windll.kernel32.SwitchToThread, c_void_p)
    else:
        pool.yield_core = ctypes.cast(ctypes.CDLL(None).sched_yield, c_void_p)
    workers = (_Worker * threads).from_address(address + ctypes.sizeof(_Pool))
    start = _python("PyThread_start_new_thread", ctypes.c_long, c_void_p, c_void_p)
    for number in range(1, threads):
        worker = workers[number]
        worker.pool, worker.number = address, number
        worker.lock = _python("PyThread_allocate_lock", c_void_p)()
        if not (worker.lock and acquire(worker.lock, 1)):
            break
        if start(load_dispatcher().serve, ctypes.addressof(worker)) == -1:
            break
    return address


def _python(name: str, result: Any, *parameters: Any) -> Any:
    """Return a function of CPython's C API."""
    return ctypes.PYFUNCTYPE(result, *parameters)((name, ctypes.pythonapi))
