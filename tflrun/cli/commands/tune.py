"""`tflrun tune`."""

from typing import Annotated

from tflrun.cli.options import InputOptions, Json, ModelOptions, ModelPath
from tflrun.cli.parameters import Option
from tflrun.cli.progress import bar
from tflrun.cli.terminal import emit_json, say
from tflrun.cli.waiting import working
from tflrun.devtools.tuning import opencl_segments, tune

EXAMPLES = """
tflrun tune model.tflite
tflrun tune model.tflite --rounds 24 --precision float16
"""


def command(
    path: ModelPath,
    inputs: InputOptions,
    options: ModelOptions,
    rounds: Annotated[
        int, Option(min=2, metavar="N", help="The number of tilings to try for each kernel.")
    ] = 10,
    as_json: Json = False,
) -> None:
    """Search for faster OpenCL tilings, and keep them for later runs on this device.

    A model with free axes is tuned for the sizes that --shape or --input gives.
    """
    model = options.load(path, backend="acl_cl" if options.backend == "auto" else options.backend)
    arrays = inputs.arrays(model, random_by_default=True)
    with working("Compiling"):
        segments = opencl_segments(model, arrays)
    with bar("Tuning", rounds * len(segments)) as advance:
        tuned = tune(model, segments, rounds, advance)
    if as_json:
        emit_json(tuned)
        return
    say(f"{tuned.device}: {tuned.improved} of {tuned.steps} distinct steps improved")
    say(f"Device time: {tuned.before_ms:.3f} ms untuned, {tuned.after_ms:.3f} ms tuned")
    if tuned.rejected_rounds:
        say(f"Discarded {tuned.rejected_rounds} rounds that failed or gave other results")
    say(f"Stored in {tuned.file}")
