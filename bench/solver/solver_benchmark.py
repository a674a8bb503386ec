"""Times the calibrated rule on one synthetic layer, beside the same algorithm in PyTorch.

Each time covers the factorization and the sweep. The loss is the weighted error as a fraction of
the weighted norm of the weights.
"""

import argparse
import json
import statistics
import subprocess
import time
from typing import NamedTuple

import torch
from harness import BIN_DIRECTORY, print_header, print_row
from torch import Tensor
from torch_solver import BLOCK_SIZES, quantize_matrix

FACTOR_RANK = 256
HESSIAN_CHUNK_ROWS = 512


class Layer(NamedTuple):
    """Weights with the Hessian factors @ factors.T + diag(variances)."""

    weights: Tensor
    factors: Tensor
    variances: Tensor

    def compute_hessian_rows(self, begin: int, end: int) -> Tensor:
        rows = self.factors[begin:end] @ self.factors.T
        rows.diagonal(begin).add_(self.variances[begin:end])
        return rows

    def compute_loss(self, values: Tensor) -> float:
        def compute_weighted_norm(matrix: Tensor) -> float:
            return float(
                (matrix @ self.factors).square().sum() + matrix.square().sum(0) @ self.variances
            )

        weights = self.weights.float()
        return compute_weighted_norm(weights - values) / compute_weighted_norm(weights)


def make_layer(row_count: int, column_count: int) -> Layer:
    torch.manual_seed(0)
    channel_scales = torch.randn(column_count).mul(0.5).exp()
    factors = torch.randn(column_count, FACTOR_RANK) / torch.arange(1, FACTOR_RANK + 1).sqrt()
    weights = torch.randn(row_count, column_count).mul_(0.02).bfloat16()
    return Layer(weights, factors * channel_scales[:, None], channel_scales.square())


def run_solver(layer: Layer, arguments: argparse.Namespace) -> tuple[dict[str, float], Tensor]:
    """Returns the worker's measurements and the dequantized weights."""
    row_count, column_count = layer.weights.shape
    flags = arguments.format, row_count, column_count, arguments.threads, arguments.cpu_level
    command = [str(BIN_DIRECTORY / "solver_worker"), *map(str, flags)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as worker:
        assert worker.stdin and worker.stdout
        for begin in range(0, column_count, HESSIAN_CHUNK_ROWS):
            worker.stdin.write(
                layer.compute_hessian_rows(begin, begin + HESSIAN_CHUNK_ROWS).numpy().data
            )
        worker.stdin.write(layer.weights.view(torch.uint8).numpy().data)
        worker.stdin.close()
        if not (line := worker.stdout.readline()):
            raise SystemExit(f"solver_worker exited with status {worker.wait()}")
        values = torch.frombuffer(bytearray(worker.stdout.read()), dtype=torch.float32)
    return json.loads(line), values.view_as(layer.weights)


def run_baseline(layer: Layer, format_name: str) -> tuple[float, Tensor]:
    """Returns the seconds and the dequantized weights."""
    weights, hessian = layer.weights.float(), layer.compute_hessian_rows(0, len(layer.factors))
    start = time.perf_counter()
    codes, scales = quantize_matrix(weights, hessian, format_name)
    return time.perf_counter() - start, codes * scales.repeat_interleave(
        BLOCK_SIZES[format_name], 1
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--format", default="nvfp4", help="the baseline runs only for nvfp4 and mxfp4"
    )
    parser.add_argument("--rows", type=int, default=14336)
    parser.add_argument("--cols", type=int, default=4096)
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--cpu-level", default="", help="applies only to narrowcast")
    parser.add_argument("--no-baseline", action="store_true")
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)
    layer = make_layer(arguments.rows, arguments.cols)
    has_baseline = arguments.format in BLOCK_SIZES and not arguments.no_baseline

    title = f"{arguments.format}, {arguments.rows}x{arguments.cols}, {arguments.threads} threads"
    print_header(title, "Solver", "Seconds", "Factorization seconds", "Peak MiB", "Loss")
    speedups = []
    for _ in range(arguments.rounds):
        result, values = run_solver(layer, arguments)
        seconds = result["factor_seconds"] + result["sweep_seconds"]
        details = f"{result['factor_seconds']:.2f}", round(result["peak_bytes"] / 2**20)
        print_row("narrowcast", f"{seconds:.2f}", *details, f"{layer.compute_loss(values):.4e}")
        if has_baseline:
            baseline_seconds, values = run_baseline(layer, arguments.format)
            print_row(
                "PyTorch", f"{baseline_seconds:.2f}", "", "", f"{layer.compute_loss(values):.4e}"
            )
            speedups.append(baseline_seconds / seconds)
    if speedups:
        print(f"\nMedian speedup: {statistics.median(speedups):.1f}x")


if __name__ == "__main__":
    main()
