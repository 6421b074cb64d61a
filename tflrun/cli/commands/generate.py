"""`tflrun generate`."""

import os
import re
import sys
from collections.abc import Iterator
from contextlib import nullcontext, suppress
from typing import Annotated, Any, NamedTuple

from tflrun.cli.options import Json, ModelOptions, ModelPath
from tflrun.cli.parameters import Option
from tflrun.cli.terminal import complain, emit_json, stream_text
from tflrun.cli.waiting import working
from tflrun.errors import InputError
from tflrun.text.answer import Answer
from tflrun.text.language_model import LanguageModel

EXAMPLES = """
tflrun generate model.litertlm --prompt "What is the capital of France?"
tflrun generate model.litertlm --system "Answer in French." --temperature 0.7
tflrun generate model.tflite --tokenizer tokenizer.json --raw --prompt "Once upon a time"
tflrun generate model.tflite --tokens 1,2,3 --max-tokens 16 --json
"""
WITHOUT = ("carry",)
_RESET = "/reset"


class AnswerOptions(NamedTuple):
    """Sampling. By default it is the bundle's, or else greedy."""

    max_tokens: Annotated[
        int | None, Option(min=1, metavar="N", help="End an answer after this many tokens.")
    ] = None
    temperature: Annotated[
        float | None, Option(min=0, metavar="T", help="0 always picks the likeliest token.")
    ] = None
    top_k: Annotated[
        int | None, Option(min=0, metavar="K", help="Sample from the K likeliest tokens; 0 is all.")
    ] = None
    top_p: Annotated[
        float | None, Option(metavar="P", help="Sample from the likeliest that add up to P.")
    ] = None
    seed: Annotated[int | None, Option(min=0, metavar="N", help="The seed of sampling.")] = None


def command(
    path: ModelPath,
    sampling: AnswerOptions,
    options: ModelOptions,
    prompt: Annotated[
        str | None, Option(metavar="TEXT", help="The message to answer; - reads standard input.")
    ] = None,
    tokens: Annotated[
        str | None, Option(metavar="1,2,3", help="A prompt as ids, which needs no tokenizer.")
    ] = None,
    system: Annotated[str | None, Option(metavar="TEXT", help="The system message.")] = None,
    raw: Annotated[
        bool, Option("--raw", help="Continue the prompt, without the chat template.")
    ] = False,
    tokenizer: Annotated[
        str | None, Option(metavar="FILE", help="A tokenizer.json or a SentencePiece model.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Stream a language model's answer.

    With no prompt, it chats: each line of standard input is a message.
    """
    if prompt is not None and tokens is not None:
        raise InputError("give --prompt or --tokens, not both")
    if prompt == "-":
        prompt = _typed(sys.stdin.read())
    given = prompt if tokens is None else _ids(tokens)
    if raw and given is None:
        raise InputError("--raw needs a --prompt to continue")
    if system is not None and (raw or tokens is not None):
        raise InputError("--system needs the chat template, which --raw and --tokens leave out")
    options.load_plugins()
    with working(f"Loading {os.path.basename(path)}"):
        model = LanguageModel(path, system=system, tokenizer=tokenizer, **options.decoder_keywords)
        answer = None if given is None else model.generate(given, raw=raw, **sampling._asdict())
    if answer:
        report = _finish(answer, model, as_json)
    else:
        interactive = sys.stdin.isatty()
        turns = _chat(model, sampling, interactive)
        report = {"turns": [_finish(turn, model, as_json, interactive) for turn in turns]}
    if as_json:
        emit_json(report)


def _chat(model: LanguageModel, sampling: AnswerOptions, interactive: bool) -> Iterator[Answer]:
    if interactive:
        complain(f"{_RESET} starts again, Ctrl-C ends an answer, and Ctrl-D quits", "note")
    for message in _messages(interactive):
        if message == _RESET:
            model.reset()
            continue
        try:
            with working("Compiling"):
                answer = model.chat(message, **sampling._asdict())
        except InputError as error:
            if not interactive:
                raise
            complain(str(error))
        else:
            yield answer


def _messages(interactive: bool) -> Iterator[str]:
    while True:
        if interactive:
            print("> ", end="", file=sys.stderr, flush=True)
        if not (line := sys.stdin.readline()):
            break
        if message := _typed(line).strip():
            yield message
    if interactive:
        print(file=sys.stderr)


def _finish(
    answer: Answer, model: LanguageModel, as_json: bool, interruptible: bool = False
) -> dict[str, Any]:
    """Generate a whole answer, printing it as it comes unless `as_json`, and return its report."""
    with suppress(KeyboardInterrupt) if interruptible else nullcontext():
        for piece in answer:
            if not as_json:
                stream_text(piece)
    if not as_json:
        stream_text("\n" if model.has_tokenizer else ",".join(map(str, answer.tokens)) + "\n")
    return {key: value for key, value in vars(answer).items() if not key.startswith("_")}


def _typed(text: str) -> str:
    """Take off what an editor adds to a file: a byte order mark, and the last line break."""
    return text.removeprefix("\ufeff").replace("\r\n", "\n").removesuffix("\n")


def _ids(text: str) -> list[int]:
    try:
        return [int(part) for part in re.split(r"[\s,]+", text.strip("[], \t\r\n"))]
    except ValueError:
        raise InputError(f"--tokens takes ids such as 1,2,3, not {text[:200]!r}") from None
