"""Times one layer of experts from Python, beside transformers in bf16 and ggml in MXFP4."""

import argparse
import copy
import itertools
import os
import time
from collections.abc import Callable
from typing import Any, NamedTuple

# Both peers get huge pages, as the server's banks do. PyTorch reads its variable when imported.
os.environ["THP_MEM_ALLOC_ENABLE"] = "1"
os.environ["GLIBC_TUNABLES"] = "glibc.malloc.hugetlb=1"

import harness
import torch
from harness import Sampler, Worker
from transformers import Qwen3MoeConfig
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeExperts

import narrowcast as nc
from narrowcast.torch import offload

# With random routings, the calls cycle through all experts, which exceed the last-level cache.
ROUTING_COUNT = 127
SPIN_SECONDS = 0.25  # The time for which the peers' idle OpenMP threads spin.


class Shape(NamedTuple):
    expert_count: int
    width: int
    hidden_size: int
    top_k: int


SHAPES = {
    "Qwen3-30B-A3B": Shape(128, 2048, 768, 8),
    "DeepSeek-V2-Lite": Shape(64, 2048, 1408, 6),
    "gpt-oss-20b": Shape(32, 2880, 2880, 4),
}


def make_experts(shape: Shape) -> Any:
    config = Qwen3MoeConfig(
        num_experts=shape.expert_count,
        hidden_size=shape.width,
        moe_intermediate_size=shape.hidden_size,
    )
    config._experts_implementation = "eager"
    with torch.device("meta"):
        experts = Qwen3MoeExperts(config).bfloat16()
    for stack in experts.to_empty(device="cpu").parameters():
        stack.data.copy_(torch.randn(stack.shape[1:]) / stack.shape[2] ** 0.5)
    return experts.eval()


def make_layer_sampler(experts: Any, shape: Shape, token_count: int) -> Sampler:
    x = torch.randn(token_count, shape.width).bfloat16()
    scores = torch.rand(ROUTING_COUNT, token_count, shape.expert_count)
    weights, indices = scores.topk(shape.top_k)
    routings = itertools.cycle(zip(indices, weights.bfloat16(), strict=True))
    return harness.make_sampler(lambda: experts(x, *next(routings)))


def make_ggml_sampler(worker: Worker, shape: Shape, token_count: int) -> Sampler | None:
    """Returns None if the worker was built without ggml."""
    case = f"mlp f32 fp4_planar {shape.width}x{shape.hidden_size} experts={shape.expert_count}"
    try:
        index = worker.add_workload(
            make=f"{case} top_k={shape.top_k} m={token_count}", ggml="mxfp4"
        )
    except RuntimeError as error:
        print(f"Skipping ggml: {error}")
        return None
    return lambda: float(worker.send_request(sample=index)["seconds"])


def select_implementation(experts: Any, implementation: str) -> Any:
    """Returns a module with the same weights and another of transformers' kernels."""
    clone = copy.copy(experts)
    clone.config = copy.deepcopy(experts.config)
    clone.config._experts_implementation = implementation
    return clone


def add_idle_time(sample: Sampler) -> Callable[[], float]:
    def sample_and_sleep() -> float:
        seconds = sample()
        time.sleep(SPIN_SECONDS)
        return seconds

    return sample_and_sleep


def measure_shape(name: str, client: nc.Client, worker: Worker, options: Any) -> None:
    shape = SHAPES[name]
    local = make_experts(shape)
    block = torch.nn.ModuleDict({"experts": local})
    offload(block, client, options.format)
    for token_count in options.tokens:
        samplers = {"narrowcast": make_layer_sampler(block.experts, shape, token_count)}
        worker.send_request(clear=True)
        if ggml_sampler := make_ggml_sampler(worker, shape, token_count):
            samplers["ggml"] = add_idle_time(ggml_sampler)
        for implementation in options.implementations:
            experts = select_implementation(local, implementation)
            samplers[implementation] = add_idle_time(
                make_layer_sampler(experts, shape, token_count)
            )
        with torch.inference_mode():
            timings = harness.run_samplers(samplers, options.rounds)
        own, ggml = timings["narrowcast"], timings.get("ggml")
        fastest = min(timings[implementation] for implementation in options.implementations)
        cells = [
            (peer, f"{peer.seconds / own.seconds:.2f}") if peer else "--"
            for peer in (fastest, ggml)
        ]
        harness.print_row(name, token_count, own, *itertools.chain(*cells))
    for bank in block.experts.banks.values():
        client.drop(bank)


def main() -> None:
    parser = argparse.ArgumentParser(prog="./run bench --experts", description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--tokens", nargs="+", type=int, default=[1, 64, 512])
    parser.add_argument("--format", default="fp4_planar", help="format of narrowcast's weights")
    parser.add_argument(
        "--implementations",
        nargs="+",
        default=["eager", "grouped_mm"],
        help="transformers' expert kernels, of which the fastest is reported",
    )
    parser.add_argument("--rounds", type=int, default=5, help="excludes one warm-up round")
    options = parser.parse_args()

    torch.manual_seed(0)
    thread_count = len(os.sched_getaffinity(0))
    torch.set_num_threads(thread_count)
    peers = "transformers, bf16", "Speedup", "ggml, MXFP4", "Speedup"
    harness.print_header("One layer of experts", "Shape", "Tokens", "narrowcast", *peers)
    with (
        harness.start_server("--bank-memory=2GiB") as address,
        harness.start_process("bench_worker", str(thread_count)) as process,
        nc.connect(address) as client,
    ):
        for name in options.shapes:
            measure_shape(name, client, Worker(process), options)


if __name__ == "__main__":
    main()
