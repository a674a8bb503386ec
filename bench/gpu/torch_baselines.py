"""PyTorch and Humming baselines. On a GPU, dense multiplication uses cuBLAS."""

import functools
import json
import statistics
import timeit
from collections.abc import Callable
from typing import Any

import torch
from cases import parse_options
from torch import Tensor

Tensors = tuple[Tensor, ...]
Call = Callable[[], object]

ROTATION_BYTES = 384 << 20
ROUND_COUNT = 9
MIN_CALLS_PER_ROUND = 16
DTYPES = {"f32": torch.float32, "bf16": torch.bfloat16, "e4m3": torch.float8_e4m3fn}
# Each format's block shape, and whether its scales are powers of two. PyTorch has no FP4 or
# HiFloat8 arithmetic to compare with.
FP8_FORMATS = {
    "block_fp8": (128, 128, True),
    "block_fp8_f32": (128, 128, False),
    "mxfp8": (1, 32, True),
}
# Humming compiles kernels for each weight configuration, so only MXFP4 is compared.
HUMMING_FORMATS = {
    "fp4_planar": {"dtype": "float4e2m1", "group_size": 32, "scale_dtype": "float8e8m0"},
}


def quantize(values: Tensor, format_name: str) -> Tensors:
    rows, cols, power_of_two = FP8_FORMATS[format_name]
    blocks = values.view(-1, rows, values.shape[1] // cols, cols).float()
    scales = (blocks.abs().amax(dim=(1, 3), keepdim=True) / 448).clamp(min=2.0**-126)
    if power_of_two:
        scales = scales.log2().ceil().exp2()
    return (blocks / scales).to(torch.float8_e4m3fn), scales


def dequantize(codes: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    return (codes.float() * scales).to(dtype)


def get_copy_count(byte_count: int) -> int:
    """Returns how many copies of the data exceed L2."""
    return min(-(-ROTATION_BYTES // byte_count), 64)


def time_graph_replays(run_calls: Call) -> list[float]:
    cuda: Any = torch.cuda
    graph = cuda.CUDAGraph()
    with cuda.graph(graph):
        run_calls()
    events = [cuda.Event(enable_timing=True) for _ in range(ROUND_COUNT + 1)]
    for event in events:
        graph.replay()
        event.record()
    events[-1].synchronize()
    return [events[i].elapsed_time(events[i + 1]) / 1e3 for i in range(ROUND_COUNT)]


def measure_median_seconds(calls: list[Call], device: str) -> float:
    """Returns seconds per call. Like gpu_bench, it replays a CUDA graph of consecutive calls."""
    calls = calls * -(-MIN_CALLS_PER_ROUND // len(calls))

    def run_calls() -> None:
        for call in calls:
            call()

    run_calls()  # Compilation and library initialization cannot be captured.
    if device == "cpu":
        samples = timeit.repeat(run_calls, number=1, repeat=ROUND_COUNT)
    else:
        samples = time_graph_replays(run_calls)
    return statistics.median(samples) / len(calls)


def time_function(function: Callable[..., object], inputs: Tensors, device: str) -> float:
    copy_count = get_copy_count(sum(tensor.nbytes for tensor in inputs))
    copies = [[tensor.clone() for tensor in inputs] for _ in range(copy_count)]
    return measure_median_seconds([functools.partial(function, *copy) for copy in copies], device)


@functools.cache
def time_dense_linear(rows: int, cols: int, m: int, dtype: torch.dtype, device: str) -> float:
    activations = torch.randn(m, cols, device=device, dtype=dtype)
    weights = torch.randn(rows, cols, device=device, dtype=dtype)
    linear = functools.partial(torch.nn.functional.linear, activations)
    return time_function(linear, (weights,), device)


@functools.cache
def time_dense_mlp(rows: int, cols: int, m: int, dtype: torch.dtype, device: str) -> float:
    activations = torch.randn(m, rows, device=device, dtype=dtype)

    def run_mlp(gate_up: Tensor, down: Tensor) -> Tensor:
        gate, up = (activations @ gate_up.T).chunk(2, dim=-1)
        return (torch.nn.functional.silu(gate) * up) @ down.T

    shapes = (2 * cols, rows), (rows, cols)
    weights = tuple(torch.randn(shape, device=device, dtype=dtype) for shape in shapes)
    return time_function(run_mlp, weights, device)


@functools.lru_cache(maxsize=1)
def make_humming_layers(format_name: str, rows: int, cols: int, dtype: torch.dtype) -> list[Any]:
    from humming.layer import HummingLayer

    weights = torch.randn(rows, cols, device="cuda", dtype=dtype)
    layers = []
    for _ in range(get_copy_count(rows * cols // 2)):
        config = dict(HUMMING_FORMATS[format_name])
        with torch.device("cuda"):
            layer = HummingLayer(rows, cols, weight_config=config, torch_dtype=dtype)
        layer.load_from_unquantized(weights)
        layer.transform()
        layers.append(layer)
    return layers


def time_case(case: str, device: str, baseline: str) -> float | None:
    """Returns seconds per call, or None if `baseline` has no equivalent of `case`."""
    call, dtype_name, format_name, shape, *options = case.split()
    dtype = DTYPES[dtype_name]
    rows, cols = map(int, shape.split("x"))
    settings = parse_options(options)
    m = settings.get("m", 1)
    if call == "mlp":
        is_supported = baseline == "torch" and "experts" not in settings
        return time_dense_mlp(rows, cols, m, dtype, device) if is_supported else None
    if call == "linear":
        if baseline == "torch":
            return time_dense_linear(rows, cols, m, dtype, device)
        if not baseline.startswith("humming") or format_name not in HUMMING_FORMATS:
            return None
        activations = torch.randn(m, cols, device=device, dtype=dtype)
        config = json.dumps({"use_batch_invariant": baseline == "humming-invariant"})
        layers = make_humming_layers(format_name, rows, cols, dtype)
        return measure_median_seconds(
            [functools.partial(x, activations, compute_config=config) for x in layers], device
        )
    if baseline.startswith("humming") or (call != "cast" and format_name not in FP8_FORMATS):
        return None

    values = torch.randn(rows, cols, device=device).to(dtype)
    function: Callable[..., object]
    inputs: Tensors = (values,)
    if call == "cast":
        function = functools.partial(torch.Tensor.to, dtype=DTYPES[format_name], copy=True)
    elif call == "quantize":
        function = functools.partial(quantize, format_name=format_name)
    else:
        function, inputs = functools.partial(dequantize, dtype=dtype), quantize(values, format_name)
    if baseline == "torch-compiled":
        torch.compiler.reset()
        function = torch.compile(lambda *arguments, inner=function: inner(*arguments))
    return time_function(function, inputs, device)
