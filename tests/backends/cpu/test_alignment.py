"""Generated code never lets LLVM assume that an address is aligned."""

import re

import numpy as np
import pytest
from llvmlite import binding as llvm

import tflrun
from tests.backends.cpu.sketches import SKETCHES, layer, sketched
from tests.backends.cpu.targets import FOREIGN, RUNNABLE, compile_for
from tests.models import Net, litert
from tflrun.backends.cpu.llvm import jit
from tflrun.backends.cpu.llvm.writer import Value, Writer
from tflrun.ir.functions import erf, tanh

ACCESS = re.compile(r"= load |^\s*store |call .*@llvm\.masked\.")
# LLVM 22 prints a masked access's alignment on its pointer, and earlier versions as an operand.
BYTE_ALIGNED = re.compile(r"\balign 1\b|@llvm\.masked\..*, i32 1, <")


def heavy_window(sketch, channels=3, dtype="float32"):
    """Its epilogue is too long to unroll, so it reads its totals back from the stack."""
    x = layer(sketch, sketch.input((1, 33, 37, channels), dtype), size=(3, 3))
    return sketch.apply(lambda x: erf(tanh(x.cast("float32") / 64)), x)


@pytest.mark.parametrize("target", [RUNNABLE["host"], FOREIGN["amx"], FOREIGN["neon"]], ids=str)
def test_every_access_states_byte_alignment(target, monkeypatch):
    # Printing the parsed module shows the alignment that LLVM assumes where none was stated.
    monkeypatch.setattr(jit, "assemble", lambda source, _: str(llvm.parse_assembly(source)))
    monkeypatch.setattr(jit, "link", lambda listings, _: "".join(listings).encode())
    listing = compile_for(target, sketched(heavy_window, *SKETCHES.values())).decode()
    accesses = [line for line in listing.splitlines() if ACCESS.search(line)]
    kinds = ["= load", "store", "masked.load", "masked.gather", "masked.scatter"]
    assert [kind for kind in kinds if kind not in "".join(accesses)] == []
    assert [line for line in accesses if not BYTE_ALIGNED.search(line)] == []


@pytest.mark.parametrize("dtype", ["float32", "int8"])
@pytest.mark.parametrize("channels", [3, 5, 6, 7])
def test_a_window_of_few_channels_with_a_heavy_epilogue(run, channels, dtype):
    run(sketched(lambda sketch: heavy_window(sketch, channels, dtype)))


@pytest.mark.parametrize("channels", [3, 5, 6, 7])
def test_a_depthwise_convolution_of_few_channels_before_gelu(channels):
    net, rng = Net(), np.random.default_rng(0)
    x, w = (rng.standard_normal((1, side, side, channels), "float32") for side in (16, 3))
    options = {"padding": "SAME", "stride_w": 1, "stride_h": 1, "depth_multiplier": 1}
    y = net.op("DEPTHWISE_CONV_2D", net.input(x.shape), w, np.ones(channels, "float32"), **options)
    content = net.model(net.op("GELU", y))
    actual = tflrun.load(content, "cpu").run(x)[0]
    np.testing.assert_allclose(actual, litert(content, x)[0], rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(
    "write",
    [
        lambda code, p: code.here("i32", 3, f"load <3 x i32>, {p}"),
        lambda code, p: code.pure("i32", 3, f"load <3 x i32>, {p}", p),
        lambda code, p: code.effect(f"store <3 x i32> zeroinitializer, {p}"),
        lambda code, p: code.invocation("llvm.masked.load.v3i32.p0", "<3 x i32>", p),
    ],
)
def test_the_writer_refuses_an_access_without_an_alignment(write):
    with pytest.raises(ValueError, match="alignment"):
        write(Writer(), Value("%p", "ptr"))
