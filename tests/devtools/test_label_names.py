"""How the labels in a data set find a model's classes."""

import pytest

from tflrun.devtools.evaluation.names import Classes, Matching, match_labels
from tflrun.errors import InputError


def matched(labels, names, **options):
    classes = Classes(len(names), dict(enumerate(names)))
    found = match_labels(labels, classes, Matching(), **options)
    return [found[label] for label in labels]


@pytest.mark.parametrize(
    ("labels", "names"),
    [
        (["golden_retriever", "TRAFFIC-LIGHT"], ["Golden Retriever", "traffic light"]),
        (["cafe\N{COMBINING ACUTE ACCENT}", "STRASSE"], ["Café", "Straße"]),
        (["a", "A"], ["a", "A"]),
        (["c++", "c#", "c"], ["C++", "C#", "C"]),
        (["+", "-", "."], ["+", "-", "."]),
        (["Tinca_tinca", "goldfish"], ["tench, Tinca tinca", "goldfish, Carassius auratus"]),
        (["n01440764", "goldfish"], ["n01440764 tench", "n01443537 goldfish"]),
        (["002.Laysan_Albatross", "n02085620-Chihuahua"], ["Laysan Albatross", "Chihuahua"]),
        (["5", "1", "10"], ["5", "1", "10"]),
        (["5_euro", "10_euro"], ["5 Euro", "10 Euro"]),
        (["0", "1"], ["crane", "crane"]),
    ],
)
def test_each_label_finds_the_class_at_its_position(labels, names):
    assert matched(labels, names) == list(range(len(labels)))


def test_an_array_of_numbers_holds_classes_even_if_their_names_are_digits():
    assert matched(["0", "1"], ["1", "0"], numbered=True) == [0, 1]


def test_imagenet_folders_follow_a_background_class():
    assert matched(["n01443537", "n01440764"], ["background", "tench", "goldfish"]) == [2, 1]


@pytest.mark.parametrize(
    ("labels", "names", "complaint"),
    [
        (["crane"], ["crane", "Crane", "crane"], "matches classes 0 .* and 2"),
        (["x", "y"], ["cat", "dog"], "no class matches 'x', 'y'"),
        (["20_euro"], ["10 euro", "coin"], "no class matches '20_euro'"),
        (["1.5"], ["15", "coin"], "no class matches '1.5'"),
    ],
)
def test_nothing_is_guessed(labels, names, complaint):
    with pytest.raises(InputError, match=complaint):
        matched(labels, names)
