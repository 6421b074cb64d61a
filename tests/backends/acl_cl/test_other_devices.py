"""What OpenCL allows a device to lack or to limit. Each test forces that on the device at hand."""

import operator
import re
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pyopencl as cl
import pytest
from numpy.testing import assert_array_equal

import tflrun
from tests import segments
from tests.backends.acl_cl.variants import backend_with, check, with_drivers_of
from tflrun.backends.acl_cl import compilation
from tflrun.backends.acl_cl.codegen import sources
from tflrun.backends.acl_cl.runtime import binaries, devices
from tflrun.backends.acl_cl.runtime.transfers import EarlyTransfers
from tflrun.ir.functions import sqrt
from tflrun.ir.types import FLOAT16, INT8, INT32

pytestmark = pytest.mark.opencl

GPU = {"is_gpu": True, "units": 4, "threads": 64, "matrix_units": False, "persistent": False}
SOFTWARE_DOT_PRODUCTS = """
#define DOT(a, b) (a.x * b.x + a.y * b.y + a.z * b.z + a.w * b.w)
#define dot_4x8packed_ss_int(a, b) DOT(as_char4(a), as_char4(b))
#define dot_4x8packed_uu_uint(a, b) DOT(as_uchar4(a), as_uchar4(b))
"""


def compiled(sketch, **traits):
    backend = backend_with(**GPU | traits)
    return backend.compilation(*sketch.request(backend))


def edit_template(monkeypatch, name, edit):
    template = sources.template
    assert edit(template(name)) != template(name)
    monkeypatch.setattr(sources, "template", lambda n: (edit if n == name else str)(template(n)))


def test_a_device_without_fma_is_never_asked_for_it():
    backend = backend_with(**GPU, has_fma=False, exact_division=False)
    code = re.sub("//.*", "", "".join(check(backend, ["stem", "depthwise", "softmax"]).sources))
    assert "mad(" in code
    assert "fma(" not in code


def test_roots_and_quotients_are_exact_where_the_device_is_3_ulp_off(monkeypatch, rng):
    def with_errors(text):
        error = "(int)(get_global_id(0) % 7) - 3"
        return re.sub(
            r"(rough_\w+\(float.*return )(.*);", rf"\1as_float(as_int(\2) + {error});", text
        )

    edit_template(monkeypatch, "rounding", with_errors)
    edges = [0, 1, 3, 4, np.inf, np.nan, 2.0**-126, 2.0**127, 2 - 2.0**-23, 4 - 2.0**-22]
    edges = np.array([*edges, *np.negative(edges)], np.float32)
    # Every significand with either parity of the exponent would be 2**24 roots. This is 1 in 16.
    dense = np.arange(0x3F800000, 0x40800000, 16, np.uint32) + rng.integers(16, size=1 << 20)
    a, b = rng.integers(2**32, size=(2, 1 << 20), dtype=np.uint32).view(np.float32)
    a[: edges.size**2], b[: edges.size**2] = (x.ravel() for x in np.meshgrid(edges, edges))
    sketch = segments.Sketch()
    x, y, z = map(sketch.given, (a, b, dense.astype(np.uint32).view(np.float32)))
    sketch.returning(
        sketch.apply(operator.truediv, x, y), sketch.apply(sqrt, x), sketch.apply(sqrt, z)
    )
    a, b, dense = arrays = list(sketch.arrays.values())
    results = compiled(sketch, exact_division=False).program().run(arrays)
    with np.errstate(all="ignore"):
        expected = [(a / b, a, b), (np.sqrt(a), a), (np.sqrt(dense), dense)]
    for actual, (wanted, *operands) in zip(results, expected, strict=True):
        subnormal = np.any([(x != 0) & (abs(x) < 2.0**-126) for x in (wanted, *operands)], axis=0)
        assert_array_equal(actual[~subnormal], wanted[~subnormal])


def test_a_cast_tests_for_nan_inside_its_conversion():
    sketch = segments.Sketch()
    x = sketch.given(np.array([np.nan, -np.inf, -1.9, 300], np.float32))
    made = compiled(sketch.returning(sketch.apply(lambda x: x.cast(INT8), x)))
    assert made.program().run(list(sketch.arrays.values()))[0].tolist() == [0, -128, -1, 127]
    assert not re.search(r": convert_\w+_sat", made.sources[0])


def test_halves_round_to_even_with_the_extension_too(rng):
    has_extension = "cl_khr_fp16" in backend_with().device.handle.extensions
    sketch = segments.Sketch()
    x = np.append(rng.uniform(-7e4, 7e4, 61), [1 + 2.0**-11, 1 + 3 * 2.0**-11, 3e-7])
    halves = sketch.apply(lambda x: x.cast(FLOAT16) * 3, sketch.given(x.astype(np.float32)))
    with np.errstate(over="ignore"):
        sketch.check(compiled(sketch.returning(halves), has_float16=has_extension).program(), 0)


def test_bytes_are_multiplied_by_dot_products(monkeypatch):
    if not backend_with().device.traits.dot_products:
        edit_template(monkeypatch, "common", lambda text: text + SOFTWARE_DOT_PRODUCTS)
    sketch = segments.Sketch()
    sketch.returning(
        segments.convolution(sketch, "int8", channels=32, zeros=(-7, 0)),
        segments.convolution(sketch, "uint8", channels=12, outputs=5, stride=2, zeros=(120, 133)),
        segments.convolution(sketch, "int8", channels=8, outputs=6, size=1, zeros=(3, -5)),
        sketch.matmul(sketch.input((2, 5, 16), "int8"), sketch.weights((2, 8, 16), "int8"), INT32),
        segments.convolution(sketch, "int8", channels=3),  # its channels make no whole word
    )
    made = compiled(sketch, dot_products=True)
    sketch.check(made.program())
    (launch,) = made.launches
    assert sum("dot_4x8packed" in routine.source for routine in launch.routines) == 4


def sums_of_many(count, terms):
    sketch = segments.Sketch()
    for _ in range(count):
        sketch.returning(
            sketch.apply(lambda *x: sum(x), *(sketch.input((4,)) for _ in range(terms)))
        )
    return sketch


@pytest.mark.parametrize(("arguments", "launches"), [(128, 2), (544, 1)])
def test_a_launch_has_no_more_arguments_than_the_device_allows(arguments, launches):
    made = compiled(sums_of_many(8, 17), arguments=arguments)
    assert len(made.launches) == launches
    assert max(len(x.allocations) + len(x.offsets) for x in made.launches) <= arguments


def test_a_kernel_with_too_many_operands_is_refused():
    kernel = sums_of_many(1, 130).kernels[0]
    assert "more operands" in backend_with(arguments=128).refusal(kernel)
    assert backend_with(arguments=544).refusal(kernel) is None


def residual_layers():
    """Its inputs, outputs, weights and live temporaries each come to several times 16 kB."""
    sketch = segments.Sketch()
    layers = [sketch.input((56, 56)) for _ in range(3)]
    for _ in range(2):
        layers = [sketch.matmul(x, sketch.weights((56, 56))) for x in layers]
    return sketch.returning(*(sketch.matmul(layers[n], layers[n - 1]) for n in range(3)))


def test_no_allocation_is_larger_than_the_device_allows(monkeypatch):
    sizes, allocate = [], cl.Buffer
    monkeypatch.setattr(cl, "Buffer", lambda *given: sizes.append(given[2]) or allocate(*given))
    monkeypatch.setattr(EarlyTransfers, "LEAST_BYTES", 1)
    sketch, backend = residual_layers(), backend_with(**GPU, allocation_bytes=26 << 10)
    *request, weights = sketch.request(backend)
    program = backend.compile(*request, weights)
    sketch.check(program)
    sketch.check(backend.load(program.executable, weights))
    samples = [[x * n for x in sketch.arrays.values()] for n in (1, 2, 3)]
    assert_array_equal(list(program.run_each(samples)), [program.run(x) for x in samples])
    assert_array_equal(program.profile(samples[0])[0], program.run(samples[0]))
    assert len(program.weights) == 3
    assert max(sizes) <= 26 << 10


def test_too_many_allocations_are_an_error_that_says_so():
    with pytest.raises(tflrun.BackendError, match=r"needs \d+ allocations of up to 16,384 bytes"):
        compiled(residual_layers(), allocation_bytes=16 << 10, arguments=64)


def test_only_a_kernel_that_refuses_its_work_group_gets_a_smaller_one(monkeypatch):
    sketch = segments.Sketch()
    x = sketch.matmul(sketch.input((40, 16)), sketch.weights((16, 16)))
    made = compiled(sketch.returning(sketch.matmul(x, sketch.weights((8, 16)))))
    hungry = made.launches[0].name

    def largest_group(device, program, kernel):
        return 24 if kernel == hungry else binaries.largest_group(device, program, kernel)

    monkeypatch.setattr(compilation, "largest_group", largest_group)
    program = made.program()
    assert [launch.threads for launch in program.launches] == [16, 64]
    sketch.check(program)


def test_a_discrete_gpu_comes_before_an_integrated_one_with_more_units():
    def device(kind, units, megahertz, shares_memory):
        return SimpleNamespace(
            type=kind,
            extensions="",
            max_compute_units=units,
            max_clock_frequency=megahertz,
            host_unified_memory=shares_memory,
        )

    rtx_2060 = device(cl.device_type.GPU, 30, 1200, False)
    iris_xe = device(cl.device_type.GPU, 96, 1300, True)
    processor = device(cl.device_type.CPU, 128, 3000, True)
    ranked = sorted([processor, iris_xe, rtx_2060], key=devices._merit, reverse=True)
    assert ranked == [rtx_2060, iris_xe, processor]


@pytest.mark.parametrize(
    ("library", "cause"),
    [
        ("libgone.so", "libgone.so: cannot open"),
        ("libRusticlOpenCL.so.1", "RUSTICL_ENABLE"),
    ],
)
def test_devices_names_the_cause_of_an_empty_list(library, cause, tmp_path):
    # Any library will do that loads, and offers no device.
    (tmp_path / "libRusticlOpenCL.so.1").symlink_to(np.linalg._umath_linalg.__file__)
    (tmp_path / "gpu.icd").write_text(str(tmp_path / library))
    env = with_drivers_of(tmp_path)
    env.pop("RUSTICL_ENABLE", None)
    command = [sys.executable, "-m", "tflrun", "devices"]
    assert cause in subprocess.run(command, env=env, capture_output=True, text=True).stderr
