import pytest

from tflrun import InputError
from tflrun.devtools.testing.lists import read_list, select

NAMES = ["add/1D", "add/4D", "mul/broadcast_a", "mul/same", "relu/x", "relu6/x", "my case/[1]"]


@pytest.fixture
def chosen(tmp_path):
    def choose(content):
        path = tmp_path / "list.txt"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        ruling, idle = select(NAMES, read_list(path))
        assert not idle
        return {name: (line.mark, line.reason) if line.mark else 1 for name, line in ruling.items()}

    return choose


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("add/1D\nrelu\n", ["add/1D", "relu/x"]),
        ("# all\n\n  mul/broadcast*  # why\n", ["mul/broadcast_a"]),
        ("./add/\nadd/4D", ["add/1D", "add/4D"]),
        ("add\\4D", ["add/4D"]),
        ("my case/[1]", ["my case/[1]"]),
        ("*/x", ["relu/x", "relu6/x"]),
        (".", NAMES),
    ],
)
def test_a_line_selects_every_case_beneath_it(chosen, text, names):
    assert list(chosen(text)) == names


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_lists_saved_on_windows(chosen, encoding):
    assert list(chosen("relu\r\n# café\r\nmul/same\r\n".encode(encoding))) == ["mul/same", "relu/x"]


def test_a_mark_beats_a_plain_line_wherever_it_stands(chosen):
    assert chosen("add/1D xfail: driver bug #12\nadd\nrelu\nrelu/x\tSKIP too slow") == {
        "add/1D": ("xfail", "driver bug #12"),
        "add/4D": 1,
        "relu/x": ("skip", "too slow"),
    }


def test_fallback_is_a_mark_only_with_its_colon(chosen, tmp_path):
    assert chosen("relu  Fallback : no kernel") == {"relu/x": ("fallback", "no kernel")}
    (tmp_path / "old.txt").write_text("cpu fallback\ngpu fallback case  skip: slow")
    patterns = [line.pattern for line in read_list(tmp_path / "old.txt")]
    assert patterns == ["cpu fallback", "gpu fallback case"]


def test_a_comment_is_not_a_mark(chosen):
    assert chosen("relu # skip: once") == {"relu/x": 1}


@pytest.mark.parametrize(
    ("text", "complaint"),
    [("relu\nadd xfail\n", "list.txt:2: give a reason"), ("# nothing\n", "names no case")],
)
def test_bad_lists(chosen, text, complaint):
    with pytest.raises(InputError, match=complaint):
        chosen(text)
