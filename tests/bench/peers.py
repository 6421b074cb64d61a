"""tflrun and its peers as functions from NumPy arrays to NumPy arrays."""

from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
from ai_edge_litert.interpreter import Interpreter

import tflrun

Arrays = Sequence[np.ndarray]
Run = Callable[[Arrays], Arrays]

PEERS = """\
cpu, acl_cl[-half]  tflrun on that backend
litert              LiteRT's interpreter with XNNPACK, on the CPU
openvino            OpenVINO on the CPU, held to float32 (needs `pip install openvino`)
litert-gpu[-half]   LiteRT's GPU accelerator (WebGPU; needs a Vulkan loader)
cudnn[-half]        the same float graph in PyTorch on cuDNN and cuBLAS, replayed as a CUDA graph;
                    plain `cudnn` is true float32, with TF32 off
inductor[-half]     the same, fused by torch.compile first (about a minute a model)
"""


def sample_inputs(model: Path) -> Arrays:
    """Those of the case folder that the model lies in, or else seeded random ones."""
    details = Interpreter(str(model)).get_input_details()
    if (recorded := model.with_name("inputs.npz")).exists():
        with np.load(recorded) as arrays:
            given = [arrays[str(number)] for number in range(len(details))]
        # A case with several steps has them along one more axis.
        return [
            x[0] if x.ndim > len(d["shape"]) else x for x, d in zip(given, details, strict=True)
        ]
    rng = np.random.default_rng(0)
    return [_random(rng, detail["shape"], np.dtype(detail["dtype"])) for detail in details]


def _random(rng: np.random.Generator, shape: Sequence[int], dtype: np.dtype) -> np.ndarray:
    if dtype.kind == "f":
        return rng.uniform(-1, 1, shape).astype(dtype)
    if dtype.itemsize > 2 or dtype.kind == "b":
        return np.zeros(shape, dtype)  # these are indices and flags
    return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)


def open_peer(name: str, model: Path, example: Arrays, threads: int) -> Run:
    family, half = name.removesuffix("-half"), name.endswith("-half")
    if family in ("cpu", "acl_cl"):
        precision = "float16" if half else "float32"
        loaded = tflrun.load(model, backend=family, precision=precision, threads=threads)
        return lambda inputs: loaded.run(*inputs)
    if name == "litert":
        return _litert(model, example, threads)
    if name == "openvino":
        return _openvino(model, threads)
    if family == "litert-gpu":
        return _litert_gpu(model, half)
    if family in ("cudnn", "inductor"):
        from tests.bench.torch_peer import cuda_graph

        run = cuda_graph(model, example[0], half, fuse=family == "inductor")
        return lambda inputs: [run(inputs[0])]
    raise SystemExit(f"there is no peer {name!r}; choose from\n{PEERS}")


def _litert(model: Path, example: Arrays, threads: int) -> Run:
    interpreter = Interpreter(str(model), num_threads=threads)
    sources = [detail["index"] for detail in interpreter.get_input_details()]
    results = [detail["index"] for detail in interpreter.get_output_details()]
    for detail, x in zip(interpreter.get_input_details(), example, strict=True):
        if x.shape != tuple(detail["shape"]):
            interpreter.resize_tensor_input(detail["index"], x.shape)
    interpreter.allocate_tensors()

    def run(inputs: Arrays) -> Arrays:
        for source, x in zip(sources, inputs, strict=True):
            interpreter.set_tensor(source, x)
        interpreter.invoke()
        return [interpreter.get_tensor(result) for result in results]

    return run


def _openvino(model: Path, threads: int) -> Run:
    from openvino import Core

    settings = {"INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": "f32"}
    request = Core().compile_model(str(model), "CPU", settings).create_infer_request()
    return lambda inputs: request.infer(list(inputs), share_inputs=True).to_tuple()


def _litert_gpu(model: Path, half: bool) -> Run:
    from ai_edge_litert.compiled_model import CompiledModel
    from ai_edge_litert.options import GpuOptions, HardwareAccelerator, Options

    options = Options(
        hardware_accelerators=HardwareAccelerator.GPU | HardwareAccelerator.CPU,
        gpu_options=GpuOptions(enforce_f32=not half, hint_waiting_for_completion=True),
    )
    compiled = CompiledModel.from_file(str(model), options=options)
    inputs, outputs = compiled.create_input_buffers(0), compiled.create_output_buffers(0)
    result = Interpreter(str(model)).get_output_details()[0]

    def run(arrays: Arrays) -> Arrays:
        inputs[0].write(arrays[0])
        compiled.run_by_index(0, inputs, outputs)
        return [outputs[0].read(int(result["shape"].prod()), result["dtype"])]

    return run
