"""Compares a transformers model's tokens per second with offloaded and with local weights."""

import argparse
import multiprocessing
import os
import statistics
import time
from multiprocessing.connection import Connection
from typing import Any

PROMPT_TOKENS = 32


def load_model(name: str, dtype: str) -> Any:
    import torch
    from transformers import AutoModelForCausalLM, LlamaConfig

    if not name.startswith("random:"):
        return AutoModelForCausalLM.from_pretrained(name, dtype=getattr(torch, dtype))
    width, hidden, layer_count = map(int, name.removeprefix("random:").split("x"))
    config = LlamaConfig(
        vocab_size=1024,
        hidden_size=width,
        intermediate_size=hidden,
        num_hidden_layers=layer_count,
        num_attention_heads=width // 64,
        num_key_value_heads=width // 256,
    )
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=getattr(torch, dtype))
    model.to_empty(device="cpu")
    values = 0.02 * torch.randn(max(tensor.numel() for tensor in model.parameters()))
    for tensor in *model.parameters(), *model.buffers():
        tensor.data.copy_(values[: tensor.numel()].view_as(tensor))
    return model.eval()


def run_case(pipe: Connection, name: str, case: str, token_count: int) -> None:
    """Times one run per request. Each case needs a process, as OpenMP reads its settings once."""
    dtype, *options = case.split(",")
    os.environ.pop("OMP_WAIT_POLICY", None)
    if "passive" in options:
        options.remove("passive")
        os.environ["OMP_WAIT_POLICY"] = "passive"
    import torch

    import narrowcast as nc
    from narrowcast.torch import offload

    model = load_model(name, dtype)
    if options:
        format, *flags = options
        offload(model, nc.connect(), format, head="head" in flags, join="apart" not in flags)
    pipe.send(None)
    times: list[float] = []

    def record_time(token_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        times.append(time.perf_counter())
        return scores

    prompt = torch.arange(3, 3 + PROMPT_TOKENS)[None]
    lengths = {"min_new_tokens": token_count + 1, "max_new_tokens": token_count + 1}
    while pipe.recv():
        times[:] = [time.perf_counter()]
        model.generate(prompt, do_sample=False, logits_processor=[record_time], **lengths)
        pipe.send((token_count / (times[-1] - times[1]), times[1] - times[0]))


def main() -> None:
    parser = argparse.ArgumentParser(prog="./run bench --tokens", description=__doc__)
    parser.add_argument(
        "cases",
        nargs="*",
        default=[
            "bfloat16",
            "bfloat16,nvfp4",
            "bfloat16,nvfp4,head",
            "bfloat16,nvfp4,head,passive",
        ],
        help="DTYPE for local PyTorch, or DTYPE,FORMAT[,head][,apart]; "
        "append ,passive to set OMP_WAIT_POLICY",
    )
    parser.add_argument(
        "--model",
        default="HuggingFaceTB/SmolLM2-135M-Instruct",
        help="a name, a directory, or random:WIDTHxHIDDENxLAYERS for a Llama with random weights",
    )
    parser.add_argument("--tokens", type=int, default=32, help="tokens generated per round")
    parser.add_argument("--rounds", type=int, default=5, help="excludes one warm-up round")
    arguments = parser.parse_args()

    pipes = {}
    for case in arguments.cases:
        pipes[case], child_pipe = multiprocessing.Pipe()
        worker_args = child_pipe, arguments.model, case, arguments.tokens
        multiprocessing.Process(target=run_case, args=worker_args, daemon=True).start()
        child_pipe.close()
    for pipe in pipes.values():
        pipe.recv()
    runs: dict[str, list[tuple[float, float]]] = {case: [] for case in pipes}
    for _ in range(arguments.rounds + 1):
        for case, pipe in pipes.items():
            time.sleep(0.25)  # Lets the previous case's threads stop spinning.
            pipe.send(True)
            runs[case].append(pipe.recv())

    print(f"| Case | Tokens a second | Range | Prompt of {PROMPT_TOKENS}, ms |\n|---|---|---|---|")
    for case, (_, *samples) in runs.items():
        rates, prefill_times = zip(*samples, strict=True)
        rate, prefill_ms = statistics.median(rates), 1e3 * statistics.median(prefill_times)
        print(f"| {case} | {rate:.1f} | {min(rates):.1f}-{max(rates):.1f} | {prefill_ms:.0f} |")


if __name__ == "__main__":
    main()
