from pathlib import Path

import pytest

from tflrun import InputError, set_limits
from tflrun.data.labels import parse_labels, read_labels

NAMES = {0: "café", 1: "tabby, cat", 2: "3 wood"}
PLAIN = "café\ntabby, cat\n3 wood\n"


def labels(content, classes=3):
    return parse_labels(content.encode() if isinstance(content, str) else content, "l").by_class(
        classes
    )


@pytest.mark.parametrize(
    "content",
    [
        PLAIN,
        PLAIN.strip(),
        PLAIN + "\n\n",
        PLAIN + "\nand a remark",
        PLAIN.replace("\n", "\r\n"),
        PLAIN.replace("\n", " \r"),
        PLAIN.encode("utf-8-sig"),
        PLAIN.encode("utf-16"),
        PLAIN.encode("cp1252"),
        'café\n"tabby, cat"\n3 wood',
        "0  café\n1  tabby, cat\n2  3 wood",
        "2: 3 wood\n0:café\n\n1\ttabby, cat",
        "1. café\n2. tabby, cat\n3. 3 wood",
        '0,café\n1,"tabby, cat"\n2,3 wood',
        '["café", "tabby, cat", "3 wood"]',
        '{"1": "tabby, cat", "0": "café", "2": "3 wood"}',
    ],
)
def test_every_form_gives_the_same_names(content):
    assert labels(content) == NAMES


def test_gaps_keep_later_classes_in_place():
    assert labels("0 a\n2 c") == {0: "a", 2: "c"}
    assert labels("a\n\nc")[2] == "c"


def test_names_that_only_look_numbered():
    assert labels("1 dollar\n5 dollars\n10 dollars")[1] == "5 dollars"
    assert labels("7\n8\n9") == {0: "7", 1: "8", 2: "9"}


@pytest.mark.parametrize(
    ("content", "classes", "message"),
    [
        (PLAIN, 4, "add a line"),
        (PLAIN, 2, "remove that line"),
        (PLAIN, 1000, "names 3 classes, but there are 1000"),
        ("\n", 3, "no labels"),
        (b"\x89PNG\0\0", 3, "not a text file"),
    ],
)
def test_a_list_for_another_model_is_refused(content, classes, message):
    with pytest.raises(InputError, match=message):
        labels(content, classes)


def test_a_numbered_name_may_span_lines():
    """A pattern that stopped at the line's end would take quadratic time to give up."""
    assert labels('{"2": "%sa\\nb"}' % (" " * 1000)) == {2: "a\nb"}


def test_an_endless_list_is_refused():
    set_limits(attachment_bytes=1000)
    try:
        with pytest.raises(InputError, match="TFLRUN_MAX_ATTACHMENT_BYTES"):
            read_labels(Path("/dev/zero"))
    finally:
        set_limits(attachment_bytes=None)
