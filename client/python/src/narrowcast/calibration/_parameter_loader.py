"""Reads single parameters of a transformers model, with transformers' own renames and merges."""

import copy
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import torch
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, dot_natural_key, rename_source_key

TensorReader = Callable[[str], torch.Tensor]


class ParameterLoader:
    """Maps the tensors of a checkpoint to the parameters and buffers of `model`.

    Attributes:
        targets: The name of the parameter that each tensor of the checkpoint is loaded into.
    """

    def __init__(self, model: Any, tensor_names: Iterable[str]) -> None:
        self._model = model
        transforms = get_model_conversion_mapping(model)
        converters = [item for item in transforms if isinstance(item, WeightConverter)]
        renamings = [item for item in transforms if not isinstance(item, WeightConverter)]
        self._converters = {p: item for item in converters for p in item.source_patterns}
        state, prefix = model.state_dict(), model.base_model_prefix
        self.targets: dict[str, str] = {}
        self._sources: dict[str, list[tuple[str, str | None]]] = defaultdict(list)
        for name in sorted(tensor_names, key=dot_natural_key):
            target, pattern = rename_source_key(name, renamings, converters, prefix, state)
            if target not in state and name in state:
                target, pattern = name, None
            if target in state:
                self.targets[name] = target
                self._sources[target].append((name, pattern))
        for pair in model.all_tied_weights_keys.items():
            for missing, stored in pair, pair[::-1]:
                if missing not in self._sources and stored in self._sources:
                    self._sources[missing] = self._sources[stored]

    def is_copied(self, name: str) -> bool:
        """Returns whether the tensor `name` is a whole parameter, without any conversion."""
        return name in self.targets and self._sources[self.targets[name]] == [(name, None)]

    def load_parameters(self, names: Iterable[str], read: TensorReader) -> dict[str, torch.Tensor]:
        """Returns those of `names` that the checkpoint has, built from the tensors of `read`."""
        parameters = {}
        for target in filter(self._sources.__contains__, names):
            sources = self._sources[target]
            first_name, first_pattern = sources[0]
            if first_pattern is None:
                parameters[target] = read(first_name)
                continue
            converter = copy.deepcopy(self._converters[first_pattern])
            for name, pattern in sources:
                converter.add_tensor(target, name, pattern, read(name))
            converted = converter.convert(target, model=self._model, config=self._model.config)
            for name, value in converted.items():
                parameters[name] = value[0] if isinstance(value, list) else value
        return parameters
