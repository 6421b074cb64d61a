"""Joins the consecutive windows or frames in which a class is present into events."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from tflrun.errors import InputError
from tflrun.io.fit.source import Origin


@dataclass
class Event:
    """`start` and `end` are in seconds, and `score` is the highest in between."""

    start: float
    end: float
    index: int
    label: str | None
    score: float
    file: str | None


class Events:
    """An event lasts while its class is in every sample, or in samples that overlap in time."""

    def __init__(self) -> None:
        self._open: dict[int, Event] = {}
        self._ended: list[Event] = []
        self._last_end = 0.0

    def add(self, origin: Origin, present: Iterable[tuple[int, str | None, float]]) -> list[Event]:
        """Take the next sample's classes, labels and scores. Return the events that are complete.

        They come in order of their start, so one waits for any that began earlier.
        """
        if origin.time is None or origin.end is None:
            raise InputError("--events needs a sound or a video, whose samples have times")
        complete = [] if origin.time else self.finish()  # each file starts at 0
        for index, event in list(self._open.items()):
            if event.end < self._last_end and event.end < origin.time:
                self._ended.append(self._open.pop(index))
        for index, label, score in present:
            new = Event(origin.time, origin.end, index, label, score, origin.file)
            event = self._open.setdefault(index, new)
            event.end, event.score = origin.end, max(event.score, score)
        self._last_end = origin.end
        return complete + self._released(min((e.start for e in self._open.values()), default=None))

    def finish(self) -> list[Event]:
        """End the open events, and return all that are left."""
        self._ended += self._open.values()
        self._open = {}
        return self._released(None)

    def _released(self, before: float | None) -> list[Event]:
        ready = [event for event in self._ended if before is None or event.start < before]
        self._ended = [e for e in self._ended if before is not None and e.start >= before]
        return sorted(ready, key=lambda event: (event.start, event.index))
