"""Runs the converter, and inspects or corrupts its output."""

import json
import re
import subprocess
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

ARCHITECTURES_PATH = Path(__file__).parents[2] / "checkpoint/plan/architectures.json"
SHARD_NAME = "model.safetensors"
NON_LAYER_PATTERN = "vision|visual|audio|projector|connector|resampler|embeddings|bias$"
MAX_WEIGHT_ERROR = 0.2  # The relative L2 error against the source. MXFP4 gives about 0.12.


class RefusedError(Exception):
    """The converter exited with status 1, and wrote nothing."""


def convert(command, source, output, *flags):
    """Runs `quantize` or `dequantize`, and returns its report."""
    arguments = [command, source, output, *flags, "--json", "--no-sync", "--threads=1"]
    result = subprocess.run(["narrowcast", *arguments], capture_output=True, text=True, timeout=120)
    if result.returncode == 1 and result.stderr and not output.exists():
        raise RefusedError(" ".join(result.stderr.split()))
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def list_verified_types(loader):
    return json.loads(ARCHITECTURES_PATH.read_text())["loaders"][loader]["verified"]


def read_quantization_config(directory):
    return json.loads((directory / "config.json").read_text()).get("quantization_config", {})


def compute_relative_error(actual, expected):
    if actual.shape != expected.shape:
        return float("inf")
    if torch.equal(actual, expected):
        return 0.0
    error = (actual.float() - expected.float()).norm() / expected.float().norm()
    return error.nan_to_num(float("inf")).item()


def count_dense_layer_elements(directory, name_part=""):
    """Counts the elements of dense matrices in the numbered layers of the main network."""
    return sum(
        tensor.numel()
        for name, tensor in load_file(directory / SHARD_NAME).items()
        if tensor.dim() >= 2
        and tensor.dtype == torch.bfloat16
        and name_part in name
        and re.search(r"\.\d+\.", name)
        and not re.search(NON_LAYER_PATTERN, name)
    )


def corrupt_scale(directory, corruption):
    """Renames, deletes or alters the last tensor of block scales, which is in the last layer."""
    tensors = {name: tensor.clone() for name, tensor in load_file(directory / SHARD_NAME).items()}
    name = max(name for name in tensors if name.endswith(("weight_scale", "_scale_inv", "_scales")))
    if corruption == "alter":
        scales = tensors[name]
        scales.view(torch.uint8).view(-1)[scales.element_size() - 1] ^= 1  # In the first scale.
    elif corruption == "rename":
        tensors[name.replace("_scale", "_factor")] = tensors.pop(name)
    else:
        del tensors[name]
    save_file(tensors, directory / SHARD_NAME, {"format": "pt"})
