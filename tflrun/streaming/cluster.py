"""Spreads a stream over Dask workers, which each load the model once."""

from __future__ import annotations

import asyncio
import threading
import time
import uuid
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import CancelledError
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from distributed import Client, KilledWorker, WorkerPlugin, get_worker

from tflrun.errors import BackendError, Error
from tflrun.io.blocks import Block
from tflrun.io.prefetch import submit_ahead
from tflrun.log import Level, listening, log, warn
from tflrun.model import load
from tflrun.plugins import load_plugin
from tflrun.streaming.batches import Deliver, Finished, Runner

_CONNECT_SECONDS = 10
_NO_WORKER_SECONDS = 60
_BLOCKS_PER_WORKER = 3  # in flight: one running, and the next already there


@dataclass(frozen=True)
class Job:
    """What a worker needs to run. The model's file is sent as `content`; plugins are not sent."""

    content: bytes
    options: Mapping[str, Any]
    plugins: Sequence[str] = ()
    batch: int = 1
    reset_each: bool = False


@dataclass(frozen=True)
class _Reply:
    finished: list[Finished]
    notes: list[tuple[str, Level]]
    error: Error | None


def run_on_cluster(address: str, job: Job, blocks: Iterable[Block], deliver: Deliver) -> None:
    try:
        client = Client(address, timeout=_CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise BackendError(f"cannot reach a Dask scheduler at {address}: {error}") from error
    name = f"tflrun-{uuid.uuid4().hex}"
    with client:
        try:
            client.register_plugin(_ModelPlugin(job), name=name)
            ahead = _BLOCKS_PER_WORKER * max(len(client.nthreads()), 1)
            submit = lambda block: client.submit(_run, name, _Opaque(block), pure=False)  # noqa: E731
            for future in submit_ahead(submit, blocks, ahead):
                reply = _wait_for(future, client)
                for message, level in reply.notes:
                    log(message, level)
                for finished in reply.finished:
                    deliver(finished)
                if reply.error:
                    raise reply.error
        except KilledWorker as error:
            raise BackendError("the same samples crashed several workers") from error
        except ImportError as error:
            raise BackendError(f"install tflrun on the scheduler and workers: {error}") from error
        finally:
            with suppress(Exception):  # the scheduler may be what was lost
                client.unregister_worker_plugin(name)


@dataclass(frozen=True)
class _Opaque:
    """Wraps a block. Dask searches tuples for tasks, and would take a bare one apart."""

    block: Block


class _ModelPlugin(WorkerPlugin):
    """Holds a worker's model. Dask installs it on every worker, even one that joins later."""

    def __init__(self, job: Job) -> None:
        self._job = job

    def setup(self, worker: Any) -> None:
        self._lock = threading.Lock()
        self._runner: Runner | None = None

    def run(self, block: Block) -> _Reply:
        finished: list[Finished] = []
        notes, failure = list[tuple[str, Level]](), None
        with self._lock, listening(lambda message, level: notes.append((message, level))):
            try:
                self._runner = self._runner or self._load()
                self._runner.run([block], finished.append)
            except Error as error:
                failure = error
        plain = [part._replace(outputs=list(map(list, part.outputs))) for part in finished]
        return _Reply(plain, notes, failure)

    def _load(self) -> Runner:
        job = self._job
        for plugin in job.plugins:
            load_plugin(plugin)
        return Runner(load(job.content, **job.options), job.batch, job.reset_each)


def _run(name: str, wrapped: _Opaque) -> _Reply:
    plugin = get_worker().plugins[name]
    assert isinstance(plugin, _ModelPlugin)
    return plugin.run(wrapped.block)


def _wait_for(future: Any, client: Client) -> _Reply:
    last_worker_seen = time.monotonic()
    while True:
        try:
            reply: _Reply = future.result(timeout=2)
            return reply
        except (TimeoutError, asyncio.TimeoutError):
            if client.nthreads():
                last_worker_seen = time.monotonic()
            elif time.monotonic() - last_worker_seen > _NO_WORKER_SECONDS:
                raise BackendError(
                    f"the cluster has had no worker for {_NO_WORKER_SECONDS} s"
                ) from None
            else:
                warn("waiting for a worker to join the cluster")
        except (CancelledError, OSError) as error:
            raise BackendError(f"lost the Dask scheduler: {error}") from error
