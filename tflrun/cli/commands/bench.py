"""`tflrun bench`."""

import time
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

from tflrun import __version__
from tflrun.cli.bundles import is_language_model
from tflrun.cli.options import InputOptions, Json, ModelOptions, ModelPath
from tflrun.cli.parameters import Option
from tflrun.cli.profiles import show_profile
from tflrun.cli.terminal import emit_json, paragraph, say, table, to_json
from tflrun.cli.units import amount, counted, duration
from tflrun.cli.waiting import working
from tflrun.devtools import benchmark
from tflrun.devtools.baseline import Baseline, Verdict
from tflrun.devtools.inspection import devices_used
from tflrun.devtools.profile import as_trace, by_type, record_runs, summarize
from tflrun.errors import InputError
from tflrun.io.write.files import check_destination, replacing
from tflrun.ir.types import Array
from tflrun.model import Model, introspect

EXAMPLES = """
tflrun bench model.tflite
tflrun bench model.tflite --backend cpu --threads 1 --runs 200 --json
tflrun bench detector.tflite --shape 1,320,320,3
tflrun bench model.tflite --profile --trace trace.json
tflrun bench model.tflite --baseline saved.json --margin 5
tflrun bench model.litertlm --prompt-tokens 128 --new-tokens 128
"""
_PROFILED_RUNS = 11


def command(
    path: ModelPath,
    inputs: InputOptions,
    options: ModelOptions,
    seconds: Annotated[float, Option(min=0, metavar="S", help="Measure for this long.")] = 2,
    runs: Annotated[
        int | None, Option(min=1, metavar="N", help="Measure this many runs instead.")
    ] = None,
    warmup: Annotated[
        int | None, Option(min=0, metavar="N", help="The number of untimed runs after the first.")
    ] = None,
    profile: Annotated[bool, Option("--profile", help="Show the time by operator type.")] = False,
    long: Annotated[bool, Option("--long", help="Profile, and list every step too.")] = False,
    trace: Annotated[
        Path | None, Option(metavar="FILE", help="Write a trace for ui.perfetto.dev.")
    ] = None,
    baseline: Annotated[
        Path | None, Option(metavar="FILE", help="Fail if slower than this saved --json report.")
    ] = None,
    margin: Annotated[
        float, Option(min=0, metavar="PERCENT", help="The slowdown allowed, beyond the noise.")
    ] = 10,
    prompt_tokens: Annotated[
        int | None, Option(min=1, metavar="N", help="Time a language model on a prompt this long.")
    ] = None,
    new_tokens: Annotated[
        int | None, Option(min=1, metavar="N", help="Time a language model's answer this long.")
    ] = None,
    as_json: Json = False,
) -> int:
    """Time a model: loading, the first run, latency and memory.

    Without --input, the inputs are random. For a language model it times prefill and decode.
    """
    profile |= long
    if trace:
        check_destination(trace)
    one_signature = inputs.files or inputs.shape or options.signature or options.carry
    answers = bool(prompt_tokens or new_tokens) or (not one_signature and is_language_model(path))
    saved = Baseline.read(baseline, answers) if baseline else None
    if answers:
        from tflrun.cli.decoder_bench import Workload, show_rates, time_decoder

        if inputs.files or inputs.shape:
            raise InputError("--input and --shape do not go with timing a decoder")
        warmup = 1 if warmup is None else warmup
        work = Workload(prompt_tokens, new_tokens, inputs.seed, seconds, runs, warmup)
        decoder, report = time_decoder(path, options, work)
        report |= _profile(decoder.model, decoder.last_inputs, _PROFILED_RUNS, profile, trace)
        show = show_rates
    else:
        model, arrays, report = _time_runs(path, inputs, options, seconds, runs, warmup)
        report |= _profile(model, arrays, min(_PROFILED_RUNS, report["runs"]), profile, trace)
        show = _show_latency
    if saved:
        report["baseline"] = saved.judge(report, margin / 100)
    if as_json:
        emit_json(report)
    else:
        if profile:
            show_profile(report["profile_by_type"], report["profile"], long)
        show(report)
        if saved:
            _show_verdict(report["baseline"])
    return 1 if saved and not report["baseline"].passed else 0


def _time_runs(
    path: str,
    inputs: InputOptions,
    options: ModelOptions,
    seconds: float,
    runs: int | None,
    warmup: int | None,
) -> tuple[Model, Sequence[Array], dict[str, Any]]:
    """Return the model, the inputs that it was timed on, and the report."""
    start = time.perf_counter()
    model = options.load(path)
    load_ms = (time.perf_counter() - start) * 1000
    introspect(model).keep_shapes_exact()
    arrays = inputs.without_carried(model).arrays(model, random_by_default=True)
    with working("Compiling"):
        (first_ms,) = benchmark.time_runs(model, arrays, 0, runs=1)
    # No spinner from here on: its thread would be part of what is measured.
    benchmark.warm_up(model, arrays, seconds, warmup)
    times = benchmark.time_runs(model, arrays, seconds, runs)
    latency = benchmark.Latency.of(times)
    return (
        model,
        arrays,
        {
            "tflrun": __version__,
            "model": Path(path).name,
            "devices": devices_used(model),
            "precision": options.precision,
            "winograd": not options.no_winograd,
            "threads": options.threads,
            "input_shapes": [array.shape for array in arrays],
            "load_ms": load_ms,
            "first_run_ms": first_ms,
            "build_ms": max(first_ms - latency.p50, 0),
            "runs": len(times),
            "latency_ms": latency,
            "runs_per_second": 1000 / latency.mean,
            "peak_memory_bytes": benchmark.peak_memory(),
            "backend_memory_bytes": benchmark.backend_memory(model),
        },
    )


def _profile(
    model: Model, arrays: Sequence[Array], runs: int, profile: bool, trace: Path | None
) -> dict[str, Any]:
    """Write any trace, and return what a profile adds to the report."""
    recorded = record_runs(model, arrays, runs) if profile or trace else []
    if trace:
        with replacing(trace) as file:
            file.write(to_json(as_trace(recorded)).encode())
    if not profile:
        return {}
    return {"profile": summarize(recorded), "profile_by_type": by_type(model, recorded)}


def _show_latency(report: dict[str, Any]) -> None:
    where = " and ".join(f"{name} ({device})" for name, device in report["devices"].items())
    paragraph(f"{report['model']} on {where or 'no backend: its outputs are constant'}", "bold")
    latency = [f"{name} {duration(ms)}" for name, ms in vars(report["latency_ms"]).items()]
    memory = [f"{amount(n, 'B')} on {name}" for name, n in report["backend_memory_bytes"].items()]
    if report["peak_memory_bytes"]:
        memory.append(f"{amount(report['peak_memory_bytes'], 'B')} for the process at its peak")
    first, build = duration(report["first_run_ms"]), duration(report["build_ms"])
    rate = f"{report['runs_per_second']:,.1f} runs a second, over {counted(report['runs'], 'run')}"
    rows = [
        ("load", duration(report["load_ms"])),
        ("first run", f"{first}, of which building {build}"),
        ("latency", ", ".join(latency)),
        ("throughput", rate),
        ("memory", ", ".join(memory)),
    ]
    table(rows, indent=2, summary=True)


def _show_verdict(verdict: Verdict) -> None:
    outcome, style = ("No slowdown", "green") if verdict.passed else ("Slowdown", "red")
    median = "the median" if verdict.measure == "latency" else f"the median {verdict.measure}"
    change = f"{median} is {verdict.change:+.1%} from the baseline's {duration(verdict.p50_ms)}"
    allowed = f"a margin of {verdict.margin:.1%} plus {verdict.noise:.1%} of noise"
    say(f"{outcome}: {change}; the limit is {allowed}", style)
