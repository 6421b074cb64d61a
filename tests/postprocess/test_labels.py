from pathlib import Path

import pytest

from tflrun import InputError, set_limits
from tflrun.postprocess.labels import parse_labels, read_labels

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
        'café,\n"tabby, cat",\n3 wood,\n',
        "café,\ntabby, cat\n3 wood\n",
        "café;;\ntabby, cat;;\n3 wood;;\n;;\n",
        'café,"tabby, cat",3 wood',
        "label\n" + PLAIN,
        '```json\n// classes\n{"café": 0.0, "tabby, cat": 1.0, "3 wood": 2.0}\n```\n',
        '0.0e+00,café\n1.0e+00,"tabby, cat"\n2.0e+00,3 wood',
        '"café","",""\n"tabby, cat","",""\n"3 wood","",""',
        "'café',\n'tabby, cat',\n'3 wood'",
        "0|café\n1|tabby, cat\n2|3 wood",
        "0 - café\n1 - tabby, cat\n2 - 3 wood",
        "café: 0\ntabby, cat: 1\n3 wood: 2",
        "# My classes\n" + PLAIN,
        "0,café\n1,tabby, cat\n2,3 wood",
        "0 café,\n1 tabby, cat,\n2 3 wood,",
        '"0","café"\n"1","tabby, cat"\n"2","3 wood"',
        '0,café,\n1, "tabby, cat",\n,,\n2,3 wood,',
        '"tabby, cat",1\ncafé,0\n3 wood,2',
        'index,mid,display_name\n0,/m/09x,café\n1,/m/0yt,"tabby, cat"\n2,/t/dd1,3 wood',
        '0,/m/09x,café\n1,/m/0yt,"tabby, cat"\n2,/t/dd1,3 wood',
        "n01440764\tcafé\nn01443537\ttabby, cat\nn01484850\t3 wood",
        "Klassen;\n\nNr;Bezeichnung\n1;café\n2;tabby, cat\n3;3 wood",
        "Class Name\tgroup\tcount\ncafé\ta\t7\ntabby, cat\tb\t9\n3 wood\tc\t8",
        ',0\n0,café\n1,"tabby, cat"\n2,3 wood',
        ',species\n0,café\n1,"tabby, cat"\n2,3 wood',
        '{"tabby, cat": 1, "café": 0, "3 wood": 2}',
        '{"0": ["n01", "café"], "1": ["n02", "tabby, cat"], "2": ["n03", "3 wood"]}',
        '[{"id": 2, "name": "café"}, {"id": 4, "name": "tabby, cat"}, {"id": 9, "name": "3 wood"}]',
        '{"stride": 32, "names": {"0": "café", "1": "tabby, cat", "2": "3 wood"}}',
        "{'stride': 32, 'nms': False, 'names': {0: 'café', 1: 'tabby, cat', 2: '3 wood'}}",
        "task: classify\nimgsz:\n- 224\nnames:\n  0: café\n  1: tabby, cat\n  2: 3 wood\nargs: {}",
        "nc: 3\nnames: [café, 'tabby, cat', 3 wood]",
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
        ("0,a,x\n1,b,y\n2,c,z", 3, "which column"),
        ("id,name\n0,a\n1,b, c\n2,d", 3, "'1, b, c' has more fields"),
        ("id,name\n0,a\n,b\n2,c", 3, "'b' has no class number"),
        ("0,a\n1,b\n1,c", 3, "class 1 is both 'b' and 'c'"),
        ("id,name\n0,a\n1,b", 1, "names 2 classes"),
        ('{"0": "a",\n"1": "b"', None, "not valid JSON.*line 2"),
        ('0,a\n1,"b\n2,c', 3, "never closed, in the row of '1'"),
        ("names: [a, b", None, "not valid YAML"),
        ('{"stride": 32, "task": "detect"}', None, "no labels"),
        ("item {\n id: 1\n}", None, "needs an id and a name"),
        (b"\x89PNG\0\0", 3, "not a text file"),
    ],
)
def test_a_list_for_another_model_is_refused(content, classes, message):
    with pytest.raises(InputError, match=message):
        labels(content, classes)


@pytest.mark.parametrize(
    "names",
    [
        ["[PAD]", ",", '"', ";", "a"],
        ["label", "name", "date"],
        ["tench, Tinca tinca", "goldfish, Carassius auratus", "class, form"],
        ["1,000 dollars", "5,000 dollars", "10,000 dollars"],
        ["Class 1", "Class 2", "Class 3"],
    ],
)
def test_names_that_look_like_syntax_stay_names(names):
    assert list(labels("\n".join(names), len(names)).values()) == names


def test_a_header_of_unknown_words_is_noted(caplog):
    caplog.set_level("INFO", "tflrun")
    assert labels("Nr;Art\n1;a\n2;b", 2) == {0: "a", 1: "b"}
    assert "'Nr, Art' for the header" in caplog.text


def test_yaml_names_stay_text():
    assert labels("names:\n- yes\n- no\n- 007") == {0: "yes", 1: "no", 2: "007"}


def test_keras_names_that_are_digits():
    assert labels('{"1": 0, "10": 1, "2": 2}') == {0: "1", 1: "10", 2: "2"}
    assert labels('{"0": 5, "1": 10, "2": 20}') == {0: "5", 1: "10", 2: "20"}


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
