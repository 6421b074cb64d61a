"""The cheaper `dataclass` and `cached_property` behave as the standard ones do."""

import dataclasses

import pytest

from tflrun import classes


def defined(dataclass, **options):
    @dataclass(**options)
    class Point:
        x: int
        note: str = dataclasses.field(default="", repr=False, compare=False)

    @dataclass(**options)
    class Pixel(Point):
        colour: str = "red"

    return Point, Pixel


@pytest.mark.parametrize("options", [{}, {"frozen": True, "slots": True}, {"eq": False}], ids=str)
def test_instances_compare_hash_and_print_alike(options):
    def behaviour(point, pixel):
        items = [point(1), point(1, "note"), point(2), pixel(1), dataclasses.replace(pixel(2), x=1)]
        distinct = len(set(items)) if point.__hash__ else None
        return [a == b for a in items for b in items], distinct, list(map(repr, items))

    ours, standard = (defined(module.dataclass, **options) for module in (classes, dataclasses))
    assert behaviour(*ours) == behaviour(*standard)


def test_a_cached_property_is_computed_once_for_each_instance():
    class Holder:
        @classes.cached_property
        def value(self):
            return object()

    first, second = Holder(), Holder()
    assert first.value is first.value is not second.value
