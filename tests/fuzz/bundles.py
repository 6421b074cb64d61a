"""Fuzzes the readers of .litertlm and .task files, with atheris.

    python -m tests.fuzz.bundles CORPUS -max_total_time=1200

An empty CORPUS folder is first filled with small bundles. Further arguments are libFuzzer's.
"""

import contextlib
import zipfile

import atheris

from tests import bundling, programs
from tests.fuzz import campaign

with atheris.instrument_imports(include=["tflrun.bundles", "tflrun.loader"]):
    import tflrun
    import tflrun.bundles.litertlm
    import tflrun.bundles.task
    from tflrun.bundles import open_source
    from tflrun.loader.module import read_module


def read(content):
    with contextlib.suppress(tflrun.Error):
        bundle = open_source(content)[1]
        for model in bundle.models if bundle else ():
            read_module(bundle.open(bundle.model(model.name)))


def first_files():
    model = programs.running_total()
    sections = [(bundling.MODEL, model, "embedder"), (bundling.WEIGHTS, b"0123", "embedder")]
    inner = bundling.task({"a.tflite": model, "b.tflite": model}, padding=2)
    return [
        bundling.litertlm(*sections, alignment=16),
        bundling.task({"inner.task": inner, "TF_LITE_PREFILL_DECODE": model}),
        bundling.task({"inner.task": inner}, zipfile.ZIP_DEFLATED),
    ]


if __name__ == "__main__":
    tflrun.set_limits(tensor_bytes=1 << 24, input_bytes=1 << 24)
    campaign.fuzz(read, None, first_files, "-timeout=60", "-rss_limit_mb=4000")
