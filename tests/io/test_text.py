"""Tables, JSON, literals and prose as inputs."""

from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tflrun
from test_models.metadata import feature, tokenizer, with_metadata
from tests.models import Net
from tflrun import InputError

TABLE = [[1.5, -2, 3], [4, 5.25, 600]]


def saved(name, content):
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return name


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("x.csv", "1.5,-2,3\n4,5.25,6e2"),
        ("x.CSV", 'a,"b, c",d\r\n"1.5", -2 ,3\r\n\r\n4,5.25,600\r\n,,\r\n'.encode("utf-8-sig")),
        ("x.csv", "sep=;\nReadings\n\nx;y;Größe\n1,5;-2;3;\n4;5,25;600;\n".encode("cp1252")),
        ("x.csv", ",0,1,2\n0,1.5,-2,3\n1,4,5.25,600\n"),
        ("x.csv", ",a,b,c\n0,1.5,-2,3\n1,4,5.25,600\n"),
        ("x.csv", "when,a,b,c,kind\n10:00,1.5,-2,3,cat\n10:01,4,5.25,600,dog\n# end, at 5"),
        ("x.txt", "# saved by NumPy\n  1.5e+00 -2   3\n  4 5.25 600\n"),
        ("x.tsv", "1.5\t\N{MINUS SIGN}2\t3\n4\t5.25\t600\n".encode("utf-16")),
        ("x.json", "[[1.5, -2, 3],\r\n [4, 5.25, 600]]".encode("utf-8-sig")),
        ("x.json", '{"x": [[1.5, -2, 3], [4, 5.25, 600]]}'),
        ("x.jsonl", '{"x": [1.5, -2, 3]}\n\n{"x": [4, 5.25, 600]}\n'),
    ],
)
def test_tables_as_people_save_them(name, content, taking, read):
    assert_array_equal(read(taking((2, 3)), saved(name, content)), TABLE)
    rows = [x for (x,) in tflrun.read_stream(taking((1, 3, 1)), name)]
    assert_array_equal(rows, np.reshape(TABLE, (2, 1, 3, 1)))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("x.csv", "a,b\n1,2\n3,cat", r"line 3, column 2 \(b\) holds 'cat'"),
        ("x.csv", "1,2\n#DIV/0!,4", "line 2, column 1 holds '#DIV/0!'"),
        ("x.csv", "1,2\n3,", "line 2, column 2 is empty"),
        ("x.csv", "1,x\n3,4", "line 1, column 2"),
        ("x.csv", "1,2\n3\n4,5", "line 2, column 2 is empty"),
        ("x.csv", "1,234;5\n6;7", "decimals or thousands"),
        ("x.csv", "1.234;5,5\n6;7", "decimals or thousands"),
        ("x.csv", "a,b\n", "no row of numbers"),
        ("x.csv", "1,2\n3,4\n5,6", "add --stream"),
        ("x.csv", b"\1\0\2", "not a text file"),
        ("x.json", "[1, 2", "not valid JSON"),
        ("x.json", "[[1, 2], [3]]", "differ in length"),
        ("x.json", "[1, null]", "None where a number"),
        ("x.json", '["a", "b"]', "no vocabulary"),
        ("x.json", f"[1, {2**70}]", "64 bits"),
        ("x.json", "[1, 1e300]", "too large"),
        ("x.jsonl", "[1, 2]\n[3,", "line 2"),
    ],
)
def test_a_bad_file_gets_its_cause(name, content, message, taking, read):
    with pytest.raises(InputError, match=f"{name}: .*{message}"):
        read(taking((1, 2)), saved(name, content))


@pytest.mark.parametrize("literal", ["[0.5]", "0.5", "[[0.5]]", "x=[.5]", "x=5e-1", '{"x": 0.5}'])
def test_literals(literal, taking, read, caplog):
    assert read(taking((1, 1)), literal).tolist() == [[0.5]]
    assert not caplog.text


def test_a_file_or_a_wildcard_is_not_a_literal(taking, read):
    np.float32([3]).tofile("1")
    np.save("2.npy", np.float32([4]))
    assert read(taking((1,)), "1") == 3
    assert [x for (x,) in tflrun.read_stream(taking((1,)), "[0-9]*.npy")] == [4]


def test_numbers_are_real_values_unless_a_type_is_named(taking, read):
    model = taking((2,), "int8", scale=0.5)
    assert read(model, "[1, 2]").tolist() == read(model, "[1.0, 2.0]").tolist() == [2, 4]
    assert read(model, "[1, 2]", dtype="int8").tolist() == [1, 2]
    with pytest.raises(InputError, match="not int8"):
        read(model, "[1, 200]", dtype="int8")
    assert read(taking((1, 1), "int64", free_axes=(1,)), f"1,{2**62 + 1}").tolist() == [
        [1, 2**62 + 1]
    ]
    with pytest.raises(InputError, match="exactly"):
        read(taking((2,), "int32"), "[1, 2.5]")


def test_strings_go_to_an_input_of_strings(taking):
    model = taking((1,), "S1", free_axes=(0,))
    assert tflrun.read(model, text="é=1")[0].tolist() == ["é=1".encode()]
    assert tflrun.read(model, '["a", "b"]')[0].tolist() == [b"a", b"b"]


def test_words_are_looked_up_in_the_models_vocabulary(caplog):
    net, about = Net(), feature("x") | {4: [tokenizer("v.txt", r"[^\w']+")]}
    words = b"<PAD> 0\n<START> 1\n<UNKNOWN> 2\nit's 7\n\xc3\xa9t 8\ngood 5\n"
    content = with_metadata(net.model(net.input((1, 5), "int32")), [about], [], {"v.txt": words})
    model = tflrun.load(content, "reference")
    assert tflrun.read(model, text=" It's so good!")[0].tolist() == [[1, 7, 2, 5, 0]]
    assert tflrun.read(model, text="e\N{COMBINING ACUTE ACCENT}t")[0].tolist() == [[1, 8, 0, 0, 0]]
    lines = tflrun.read_stream(model, saved("x.txt", "good\r\n\r\na b c d good\r\n"))
    assert [x.tolist() for (x,) in lines] == [[[1, 5, 0, 0, 0]], [[1, 2, 2, 2, 2]]]
    assert "first 5 tokens" in caplog.text
    assert tflrun.read(model, "[1, 2, 3, 4, 5]")[0].tolist() == [[1, 2, 3, 4, 5]]
    with pytest.raises(InputError, match="use --text"):
        tflrun.read(model, "so good")


@pytest.mark.parametrize(
    ("length", "ids"), [(8, [2, 4, 5, 6, 1, 7, 3, 0]), (4, [2, 4, 5, 3])], ids=["padded", "cut"]
)
def test_one_text_fills_berts_three_inputs(length, ids):
    net, names = Net(), ("segment_ids", "ids", "mask")
    content = with_metadata(
        net.model(*(net.input((1, length), "int32") for _ in names)),
        list(map(feature, names)),
        [],
        {"v.txt": "\n".join("[PAD] [UNK] [CLS] [SEP] cafe ##s , 好".split()).encode()},
        subgraph={5: [tokenizer("v.txt")]},
    )
    model = tflrun.load(content, "reference")
    expected = [[[0] * length], [ids], [[int(bool(id)) for id in ids]]]
    assert_array_equal(tflrun.read(model, text="Cafés, cafez好"), expected)
    assert_array_equal(
        list(tflrun.read_stream(model, saved("x.txt", "Cafés, cafez好"))), [expected]
    )
