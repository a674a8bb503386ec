"""Measures the peak memory of `narrowcast-torch quantize` on a synthetic model, server included."""

import argparse
import contextlib
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import psutil
import torch
import transformers
from safetensors.torch import save_file

CONFIGS = {
    "llama-3-8b": lambda: transformers.LlamaConfig(
        vocab_size=128256,
        hidden_size=4096,
        intermediate_size=14336,
        num_attention_heads=32,
        num_key_value_heads=8,
    ),
    "qwen3-30b-a3b": lambda: transformers.Qwen3MoeConfig(
        vocab_size=151936,
        hidden_size=2048,
        moe_intermediate_size=768,
        num_experts=128,
        num_experts_per_tok=8,
        num_attention_heads=32,
        num_key_value_heads=4,
        head_dim=128,
    ),
}
TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
POLL_SECONDS = 0.05


def list_shapes(config: Any) -> dict[str, tuple[int, ...]]:
    """Returns the tensors of a one-layer model, with separate experts as in published models."""
    config.num_hidden_layers = 1
    with torch.device("meta"):
        state = transformers.AutoModelForCausalLM.from_config(config).state_dict()
    shapes = {}
    for name, tensor in state.items():
        parent, _, leaf = name.rpartition(".")
        if tensor.ndim < 3:
            shapes[name] = tuple(tensor.shape)
            continue
        parts = ["gate_proj", "up_proj"] if leaf == "gate_up_proj" else [leaf]
        for expert in range(len(tensor)):
            shape = tensor.shape[1] // len(parts), tensor.shape[2]
            shapes |= {f"{parent}.{expert}.{part}.weight": shape for part in parts}
    return shapes


def write_model(config: Any, layer_count: int, directory: Path) -> None:
    """Writes one shard for each layer. Every matrix repeats one sequence of random values."""
    torch.manual_seed(0)
    values = (0.02 * torch.randn((1 << 24) + 1)).bfloat16()

    def make_tensor(shape: tuple[int, ...]) -> torch.Tensor:
        if len(shape) == 1:
            return torch.ones(shape, dtype=torch.bfloat16)
        count, start = shape[0] * shape[1], int(torch.randint(1 << 23, ()))
        piece = values[start : start + count]
        return piece.repeat(-(-count // len(piece)))[:count].view(shape)

    shapes = list_shapes(config)
    weight_map: dict[str, str] = {}
    layer = {name: shape for name, shape in shapes.items() if ".layers.0." in name}
    shards = [{name: shape for name, shape in shapes.items() if name not in layer}]
    for index in range(layer_count):
        shards.append({name.replace(".0.", f".{index}.", 1): s for name, s in layer.items()})
    for index, shard in enumerate(shards):
        name = f"model-{index}.safetensors"
        save_file({key: make_tensor(shape) for key, shape in shard.items()}, directory / name)
        weight_map |= dict.fromkeys(shard, name)
    index_text = json.dumps({"metadata": {}, "weight_map": weight_map})
    (directory / "model.safetensors.index.json").write_text(index_text)
    config.num_hidden_layers, config.dtype = layer_count, "bfloat16"
    config.save_pretrained(directory)
    transformers.AutoTokenizer.from_pretrained(TOKENIZER).save_pretrained(directory)


def measure_peak_bytes(command: list[str]) -> int:
    """Returns the largest sum of the resident sizes of the command and its descendants."""
    process, peak = psutil.Popen(command, stdout=sys.stderr), 0
    while process.poll() is None:
        with contextlib.suppress(psutil.NoSuchProcess):
            processes = [process, *process.children(recursive=True)]
            peak = max(peak, sum(item.memory_info().rss for item in processes))
        time.sleep(POLL_SECONDS)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    return peak


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=CONFIGS)
    parser.add_argument("--layers", type=int, nargs="+", required=True, help="layer counts")
    parser.add_argument("--text", required=True)
    parser.add_argument("--tokens", type=int, default=4096)
    parser.add_argument("--gradients", action="store_true")
    arguments = parser.parse_args()
    for layer_count in arguments.layers:
        with tempfile.TemporaryDirectory() as name:
            (model := Path(name, "model")).mkdir()
            write_model(CONFIGS[arguments.shape](), layer_count, model)
            size = sum(path.stat().st_size for path in model.iterdir())
            command = [sys.executable, "-m", "narrowcast.calibration", "quantize", str(model)]
            command += [f"{name}/output", "--format=nvfp4", "--target=vllm", "--device=cpu"]
            command += [f"--text={arguments.text}", f"--tokens={arguments.tokens}"]
            peak = measure_peak_bytes(command + ["--gradients"] * arguments.gradients)
        print(
            f"{arguments.shape}, {layer_count} layers, {size / 2**30:.1f} GiB: "
            f"peak {peak / 2**30:.2f} GiB",
            flush=True,
        )


if __name__ == "__main__":
    main()
