import io
from pathlib import Path

import pytest

from tests.decoders import END, bundle, byte_tokenizer, decoder, message, phrase, successors
from tflrun.cli import decoder_bench
from tflrun.cli.terminal import stream_text
from tflrun.text.timing import Rates

SCRIPT = byte_tokenizer()[1].encode("Aé\x1b<end>")


@pytest.fixture(autouse=True)
def models(workspace):
    model = decoder(successors(*SCRIPT), 32, [8])
    roles = message((1, message((1, "<start>"), (2, "<end>"))))
    Path("m.tflite").write_bytes(model)
    Path("m.litertlm").write_bytes(bundle(model, (2, phrase([END])), (3, roles)))
    Path("checkpoint").mkdir()
    Path("checkpoint/config.json").write_text("{}")
    Path("tokenizer.json").write_bytes(b"\xef\xbb\xbf" + byte_tokenizer()[0])


def test_an_answer_is_printed_alone(shell, monkeypatch):
    assert vars(shell("generate m.litertlm --prompt ?")) == {
        "status": 0,
        "out": "Aé\x1b\n",
        "err": "",
    }
    monkeypatch.setattr("sys.stdout.isatty", lambda: True)
    assert shell("generate m.litertlm --prompt ?").out == "Aé\\x1b\n"


@pytest.mark.parametrize("line", ["m.litertlm --prompt ?", "--prompt=? m.litertlm"])
def test_a_prompt_makes_generate_the_default_command(shell, line):
    assert shell(line).out == "Aé\x1b\n"


def test_the_json(shell):
    report = shell("generate m.litertlm --prompt ? --max-tokens 3 --json").json
    assert report.pop("prefill_tokens_per_s") > 0 < report.pop("decode_tokens_per_s")
    prompt = byte_tokenizer()[1].encode("<start>?<end>")
    assert report == {
        "text": "Aé",
        "tokens": SCRIPT[:3],
        "prompt_tokens": prompt,
        "stop_reason": "max_tokens",
    }


def test_a_plain_model(shell):
    assert (
        shell("generate m.tflite --tokens 5,6 --max-tokens 2").out == f"{SCRIPT[0]},{SCRIPT[1]}\n"
    )
    ending = shell("generate m.tflite --tokenizer tokenizer.json --prompt ?")
    assert (ending.out, "no chat template" in ending.err) == ("Aé\x1b\n", True)


def test_a_chat_takes_a_message_from_each_line(shell, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO("\ufeff?\r\n\r\n!\r\n/reset\r\n!"))
    turns = shell("generate m.litertlm --json").json["turns"]
    prompts = [byte_tokenizer()[1].decode(turn["prompt_tokens"]) for turn in turns]
    assert prompts == ["<start>?<end>", "<start>?<end>Aé\x1b<start>!<end>", "<start>!<end>"]


def test_ctrl_c_ends_one_answer_of_a_chat_at_a_terminal(shell, monkeypatch):
    def interrupt_once(text):
        monkeypatch.setattr("tflrun.cli.commands.generate.stream_text", stream_text)
        stream_text(text)
        raise KeyboardInterrupt

    monkeypatch.setattr("sys.stdin", io.StringIO("?\n!\n"))
    monkeypatch.setattr("sys.stdin.isatty", lambda: True)
    monkeypatch.setattr("tflrun.cli.commands.generate.stream_text", interrupt_once)
    ending = shell("generate m.litertlm")
    assert (ending.status, ending.out) == (0, "A\nAé\x1b\n")


def test_a_prompt_from_standard_input(shell, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO("?\r\n!\r\n"))
    report = shell("generate m.litertlm --raw --prompt - --json").json
    assert byte_tokenizer()[1].decode(report["prompt_tokens"]) == "?\n!"


@pytest.mark.parametrize(
    ("line", "status", "problem"),
    [
        ("generate m.tflite --prompt a", 2, "no tokenizer. Give one with --tokenizer"),
        ("generate m.tflite --tokens 1,x", 2, "--tokens takes ids"),
        ("generate m.tflite --tokens 1 --prompt a", 2, "not both"),
        ("generate m.tflite --tokenizer seven.png --prompt a", 2, "is not a tokenizer.json"),
        ("bench m.litertlm --new-tokens 8 --carry a=b", 2, "leave out --carry"),
        ("m.litertlm", 2, "this is a language model. Add --prompt"),
        ("m.litertlm --text Why?", 2, "this is a language model. Add --prompt"),
        ("m.tflite --tokens 1,x", 2, "--tokens takes ids"),
        ("generate Qwen/Qwen2.5-0.5B --prompt a", 2, "must first be converted"),
        ("generate checkpoint --prompt a", 2, "must first be converted"),
        ("generate models/m.litertlm --prompt a", 2, "No such file"),
        ("generate m.litertlm --raw", 2, "--raw needs a --prompt"),
        ("generate m.litertlm --raw --system a --prompt a", 2, "--system needs the chat template"),
        (
            f"generate m.litertlm --prompt {'?' * 40}",
            2,
            "42 tokens, but the model's cache holds 32",
        ),
        ("generate digits.tflite --tokens 1", 3, "not a language model"),
        ("bench m.tflite --new-tokens 8 --prompt-tokens 25", 2, "and 8 new ones do not fit"),
        ("bench m.tflite --new-tokens 8 --input seven.npy", 2, "do not go with"),
    ],
)
def test_errors(shell, line, status, problem):
    ending = shell(line)
    assert (ending.status, ending.out, ending.err.count("\n")) == (status, "", 1)
    assert problem in ending.err


@pytest.mark.parametrize("name", ["m.tflite", "m.litertlm"])
def test_bench_ignores_stop_tokens(shell, name):
    line = f"bench {name} --prompt-tokens 16 --new-tokens 16 --runs 2"
    report = shell(f"{line} --json --profile").json
    assert report["prefill_tokens_per_s"] > 0 < report["decode_tokens_per_s"]
    assert (report["runs"], report["new_tokens"]) == (2, 16)
    assert "DYNAMIC_UPDATE_SLICE" in str(report["profile"])
    assert shell(line).rows[3].endswith("tokens a second, for 16 tokens")


@pytest.mark.parametrize(
    ("line", "lengths"),
    [("m.litertlm", (16, 16)), ("m.tflite --new-tokens 8", (24, 8)), ("m.tflite", (None, None))],
)
def test_bench_fits_its_usual_lengths_to_the_cache(shell, line, lengths):
    report = shell(f"bench {line} --runs 1 --json").json
    assert (report.get("prompt_tokens"), report.get("new_tokens")) == lengths


@pytest.mark.parametrize(
    ("rates", "status", "verdict"),
    [
        ((1000, 95), 0, "No slowdown: the median decode is +5.3% from the baseline's 160 ms"),
        ((500, 200), 1, "Slowdown: the median prefill is +100.0% from the baseline's 16 ms"),
        ((2000, 80), 1, "Slowdown: the median decode is +25.0% from the baseline's 160 ms"),
    ],
)
def test_a_baseline_judges_prefill_and_decode(shell, monkeypatch, rates, status, verdict):
    monkeypatch.setattr(decoder_bench, "time_answer", lambda *_: Rates(1000, 100))
    Path("saved.json").write_text(shell("bench m.litertlm --runs 2 --json").out)
    monkeypatch.setattr(decoder_bench, "time_answer", lambda *_: Rates(*rates))
    ending = shell("bench m.litertlm --runs 2 --baseline saved.json")
    assert (ending.status, ending.err) == (status, "")
    assert verdict in ending.out


def test_a_baseline_must_have_timed_the_same(shell):
    answers, runs = "bench m.litertlm --runs 1", "bench m.litertlm --runs 1 --signature decode"
    Path("answers.json").write_text(shell(f"{answers} --json").out)
    Path("runs.json").write_text(shell(f"{runs} --json").out)
    assert "times a language model's answers" in shell(f"{runs} --baseline answers.json").err
    assert "times single runs" in shell(f"{answers} --baseline runs.json").err
    assert "new_tokens: 16" in shell(f"{answers} --new-tokens 4 --baseline answers.json").err
