"""`tflrun bench` on a language model."""

import time
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

from tflrun import __version__
from tflrun.cli.options import ModelOptions
from tflrun.cli.terminal import say, table
from tflrun.cli.units import amount, counted, duration
from tflrun.cli.waiting import working
from tflrun.devtools.benchmark import Latency, peak_memory
from tflrun.devtools.inspection import devices_used
from tflrun.runtime.options import Options
from tflrun.text.decoder import Decoder, open_decoder
from tflrun.text.metadata import read_metadata
from tflrun.text.timing import Rates, random_prompt, time_answer

_FEWEST_RUNS = 3
_USUAL_TOKENS = 128


class Workload(NamedTuple):
    prompt_tokens: int | None
    new_tokens: int | None
    seed: int
    seconds: float
    runs: int | None
    warmup: int


def time_decoder(
    path: str, options: ModelOptions, work: Workload
) -> tuple[Decoder, dict[str, Any]]:
    """Return the decoder, and a report with the median of each rate."""
    options.load_plugins()
    start = time.perf_counter()
    with working(f"Loading {Path(path).name}"):
        (checked := Options(**options.decoder_keywords)).check()
        file, bundle = open_decoder(path)
        decoder = Decoder(file, bundle, read_metadata(bundle), checked)
        prompt_tokens, new_tokens = _lengths(work, decoder.capacity)
        prompt = random_prompt(decoder, prompt_tokens, new_tokens, work.seed)
        decoder.rewind_for(prompt)
    load_ms = (time.perf_counter() - start) * 1000
    for _ in range(work.warmup):
        time_answer(decoder, prompt, new_tokens)
    runs: list[Rates] = []
    end = time.perf_counter() + work.seconds
    while len(runs) < (work.runs or _FEWEST_RUNS) or (not work.runs and time.perf_counter() < end):
        runs.append(time_answer(decoder, prompt, new_tokens))
    prefill, decode = zip(*runs, strict=True)
    return decoder, {
        "tflrun": __version__,
        "model": Path(path).name,
        "devices": devices_used(decoder.model),
        "precision": options.precision,
        "threads": options.threads,
        "prompt_tokens": prompt_tokens,
        "new_tokens": new_tokens,
        "load_ms": load_ms,
        "runs": len(runs),
        "prefill_tokens_per_s": median(prefill),
        "decode_tokens_per_s": median(decode),
        "prefill_ms": Latency.of([1000 * prompt_tokens / rate for rate in prefill]),
        "decode_ms": Latency.of([1000 * new_tokens / rate for rate in decode]),
        "peak_memory_bytes": peak_memory(),
    }


def _lengths(work: Workload, capacity: int) -> tuple[int, int]:
    """A length that is not given is the usual one, or as much of that as the cache has room for."""
    given = work.prompt_tokens or work.new_tokens
    other = max(min(_USUAL_TOKENS, capacity - given if given else capacity // 2), 1)
    return work.prompt_tokens or other, work.new_tokens or other


def show_rates(report: dict[str, Any]) -> None:
    where = " and ".join(f"{name} ({device})" for name, device in report["devices"].items())
    say(f"{report['model']} on {where}", "bold")

    def rate(phase: str, tokens: int) -> tuple[str, str]:
        speed = f"{report[f'{phase}_tokens_per_s']:,.1f} tokens a second"
        return phase, f"{speed}, for {counted(tokens, 'token')}"

    rows = [
        ("load", f"{duration(report['load_ms'])}, with building"),
        rate("prefill", report["prompt_tokens"]),
        rate("decode", report["new_tokens"]),
        ("runs", f"{report['runs']}; the rates are medians"),
    ]
    if report["peak_memory_bytes"]:
        rows.append(("memory", f"{amount(report['peak_memory_bytes'], 'B')} at the process's peak"))
    table(rows, indent=2)
