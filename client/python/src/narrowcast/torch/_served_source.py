"""Provides a model's weights from the server's --weights."""

import sys
from collections.abc import Callable, Sequence

import grpc
import torch

from .._client import Client
from .._error import Error, make_invalid_argument
from .._operations.banks import Bank
from ._expert_detection import ExpertsStructure
from ._fused_weights import FusedWeights
from ._remote_weights import ExpertStack
from ._selection import Layers, get_base_model, get_checkpoint_names

# The names under which checkpoints store the parts of a stacked parameter, one expert at a time.
_EXPERT_PARTS: dict[str, list[tuple[str, ...]]] = {
    "gate_up_proj": [("gate_proj", "up_proj"), ("w1", "w3")],
    "down_proj": [("w2",)],
}


class ServedSource:
    """Finds the served tensor of each parameter. Its methods take names from `named_modules`."""

    def __init__(self, model: torch.nn.Module, client: Client, prefix: str) -> None:
        self._client, self._prefix = client, prefix
        self._checkpoint_names = get_checkpoint_names(model)
        self._banks: dict[str, Bank] = {}
        self.tensor_names: list[str] = []
        rename = _make_renamer(get_base_model(model))
        for bank in client.named_banks():
            if bank.name.startswith(prefix):
                self.tensor_names.append(bank.name.removeprefix(prefix))
                names = rename(self.tensor_names[-1])
                self._banks.update(dict.fromkeys(names[:1], bank))
                for name in names[1:]:
                    self._banks.setdefault(name, bank)

    def find_banks(self, module_name: str, parameter_name: str) -> list[Bank]:
        """Returns the served tensors whose rows, in order, form a parameter, or an empty list."""
        prefix = f"{self._checkpoint_names[module_name]}.".lstrip(".")
        candidates = [[parameter_name], [f"{parameter_name}.weight"]]
        for parts in _EXPERT_PARTS.get(parameter_name, ()):
            candidates.append([f"{part}.weight" for part in parts])
        for names in candidates:
            if all(prefix + name in self._banks for name in names):
                return [self._banks[prefix + name] for name in names]
        return []

    def get_unsupported_reason(self, name: str, layer: torch.nn.Linear) -> str:
        banks = self.find_banks(name, "weight")
        if not banks:
            return self._describe_missing_tensor(name, "weight")
        require_shape(banks[0], (layer.out_features, layer.in_features))
        return ""

    def get_unsupported_experts_reason(
        self, name: str, module: torch.nn.Module, structure: ExpertsStructure
    ) -> str:
        for role, (expert_count, rows, cols) in structure.shapes.items():
            banks = self.find_banks(name, f"{role}_proj")
            if not banks or (len(banks) > 1 and structure.formula.interleaved):
                return self._describe_missing_tensor(name, f"{role}_proj")
            if rows != cols and banks[0].shape == (expert_count, cols, rows):
                return f"the server's {banks[0].name} is [experts, in, out], not [experts, out, in]"
            for bank in banks:
                require_shape(bank, (expert_count, rows // len(banks), cols))
        if any(p.is_meta for key, p in module.named_parameters() if key.endswith("_bias")):
            return "its biases are on the meta device; load them first, or use from_pretrained"
        return ""

    def _describe_missing_tensor(self, module_name: str, parameter_name: str) -> str:
        tensor_name = f"{self._prefix}{self._checkpoint_names[module_name]}.{parameter_name}"
        return f"the server's --weights has no {tensor_name}; pass a format"

    def get_block_rows(self, name: str) -> int:
        return self.find_banks(name, "weight")[0].block[0]

    def make_weights(self, bank_groups: list[Layers], affinity: str) -> list[FusedWeights]:
        """Takes sibling layers, grouped by the bank that they may share, and keeps their order."""
        result = []
        for group in bank_groups:
            names = [self.find_banks(name, "weight")[0].name for name in group]
            row_counts = [layer.out_features for layer in group.values()]
            result += fetch_weights(self._client, names, row_counts, affinity)
        return result

    def make_stacks(
        self, name: str, module: torch.nn.Module, structure: ExpertsStructure, affinity: str
    ) -> dict[str, ExpertStack]:
        stacks = {}
        for role in structure.shapes:
            banks = self.find_banks(name, f"{role}_proj")
            for part, bank in zip(["gate", "up"] if len(banks) > 1 else [role], banks, strict=True):
                pinned_bank = self._client.bank(bank.name, affinity=affinity)
                stacks[part] = ExpertStack(self._client, pinned_bank)
        return stacks


def require_shape(bank: Bank, expected: tuple[int, ...]) -> None:
    if bank.shape != expected:
        raise make_invalid_argument(
            f"{bank.name} has the shape {bank.shape} on the server and {expected} here; start "
            "the server with this model's checkpoint"
        )


def fetch_weights(
    client: Client, names: Sequence[str], row_counts: Sequence[int], affinity: str
) -> list[FusedWeights]:
    """Returns the served tensors in one bank if the server can join them, or else in one each."""
    if len(names) > 1:
        try:
            return [
                FusedWeights(client, client.bank(",".join(names), affinity=affinity), row_counts)
            ]
        except Error as error:
            if error.code != grpc.StatusCode.INVALID_ARGUMENT:  # Global scales may be unequal.
                raise
    return [
        FusedWeights(client, client.bank(name, affinity=affinity), [row_count])
        for name, row_count in zip(names, row_counts, strict=True)
    ]


def _make_renamer(model: torch.nn.Module) -> Callable[[str], list[str]]:
    """Returns a function that lists a checkpoint tensor's possible names in `model`, best first.

    The list is empty if transformers would transform the tensor's values while loading it.
    """
    if "transformers.core_model_loading" not in sys.modules or not hasattr(model, "base_model"):
        return lambda name: [name]
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightConverter

    transforms = get_model_conversion_mapping(model)
    converters = [item for item in transforms if isinstance(item, WeightConverter)]
    renamings = [item for item in transforms if not isinstance(item, WeightConverter)]
    prefix = f"{getattr(model, 'base_model_prefix', '')}."

    def rename(name: str) -> list[str]:
        renamed = name
        for renaming in renamings:
            renamed, _ = renaming.rename_source_key(renamed)
        if "experts" not in renamed and any(c.rename_source_key(renamed)[1] for c in converters):
            return []
        return [renamed, name, prefix + renamed, renamed.removeprefix(prefix)]

    return rename
