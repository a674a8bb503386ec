"""Finds a model's directory, and reads its tensors one at a time."""

import json
from pathlib import Path

import torch
from huggingface_hub import snapshot_download
from safetensors import safe_open

_HUB_FILES = ["*.json", "*.safetensors", "*.txt", "*.model", "*.jinja", "*.md", "LICENSE*"]
_OTHER_WEIGHT_COPIES = ["*/*", "consolidated*"]


def resolve_directory(name: str) -> Path:
    """Returns the directory `name`, or else downloads the model with that hub id."""
    directory = Path(name)
    if not directory.exists():
        try:
            directory = Path(
                snapshot_download(
                    name, allow_patterns=_HUB_FILES, ignore_patterns=_OTHER_WEIGHT_COPIES
                )
            )
        except (OSError, ValueError) as error:
            reason = str(error).strip().splitlines()[0]
            raise ValueError(f"{name} is not a directory or a model of the hub: {reason}") from None
    if not (directory / "config.json").is_file():
        raise ValueError(f"{name} has no config.json; pass a transformers model directory")
    return directory


class Checkpoint:
    """The safetensors shards of a model directory."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        single_shard = directory / "model.safetensors"
        index = directory / "model.safetensors.index.json"
        if single_shard.exists():
            with safe_open(single_shard, "pt") as shard:
                self.shards = dict.fromkeys(shard.keys(), single_shard)
        elif index.exists():
            weight_map = json.loads(index.read_bytes())["weight_map"]
            self.shards = {name: directory / shard for name, shard in weight_map.items()}
        else:
            raise ValueError(f"{directory} has no {single_shard.name} or {index.name}")

    def read_tensor(self, name: str) -> torch.Tensor:
        """Returns a memory-mapped tensor, whose pages are released with it."""
        with safe_open(self.shards[name], "pt") as shard:
            tensor: torch.Tensor = shard.get_tensor(name)
            return tensor
