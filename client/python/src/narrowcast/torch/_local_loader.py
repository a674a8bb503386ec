"""Loads a checkpoint with transformers, except for the weights that a server provides.

transformers resolves the files, shards, renames, dtypes and devices. A registered quantizer, which
is its way to change a model before loading, removes the served parameters, so it never reads them.
"""

import copy
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from safetensors import safe_open
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from .._client import Client
from .._error import make_invalid_argument
from ._remote_weights import ExpertStack, read_matrix
from ._served_source import ServedSource, require_shape
from ._version_guard import VersionGuard

_METHOD = "narrowcast_server"
_CODE_DTYPES = "F8", "F4", "U8", "I8"


@register_quantization_config(_METHOD)
class _HookConfig(QuantizationConfigMixin):
    def __init__(self, prepare_model: Callable[[Any, list[str]], None] | None = None) -> None:
        self.quant_method = _METHOD
        self.prepare_model = prepare_model

    def to_dict(self) -> dict[str, Any]:
        return {"quant_method": _METHOD}


@register_quantizer(_METHOD)
class _HookQuantizer(HfQuantizer):
    is_trainable = True

    def is_serializable(self) -> bool:
        return True

    def _process_model_before_weight_loading(self, model: Any, **options: Any) -> None:
        self.quantization_config.prepare_model(model, options["checkpoint_files"])

    def postprocess_model(self, model: Any, **options: Any) -> None:
        self.remove_quantization_config(model)


@dataclass
class LocalModel:
    """A model whose served parameters are on the meta device."""

    model: Any
    client: Client
    source: ServedSource
    guard: VersionGuard

    def read_served_parameters(self, module_name: str) -> dict[str, torch.Tensor]:
        """Dequantizes the served parameters of a module that runs in this process."""
        parameters = self.model.get_submodule(module_name).named_parameters(recurse=False)
        parameters = {name: parameter for name, parameter in parameters if parameter.is_meta}
        banks = {name: self.source.find_banks(module_name, name) for name in parameters}
        is_transposed = any(
            parameter.dim() == 3 and banks[name][0].shape[-1] != parameter.shape[-1]
            for name, parameter in parameters.items()
        )
        result = {}
        for name, parameter in parameters.items():
            *stack, rows, cols = (parameter.mT if is_transposed else parameter).shape
            parts = []
            for bank in banks[name]:
                require_shape(bank, (*stack, rows // len(banks[name]), cols))
                self.guard.add_replica(self.client, bank.affinity, bank.name)
                if stack:
                    parts.append(ExpertStack(self.client, bank).dequantize(parameter.dtype))
                else:
                    parts.append(read_matrix(self.client, bank).to(parameter.dtype))
            values = torch.cat(parts, -2)
            result[name] = (values.mT if is_transposed else values).contiguous()
        return result


def load_local_model(
    directory: str | os.PathLike[str],
    client: Client,
    prefix: str,
    model_class: Any,
    options: dict[str, Any],
    guard: VersionGuard,
) -> LocalModel:
    """`options` are those of transformers' `from_pretrained`. The caller verifies `guard`."""
    # A constant affinity selects one replica, which reports any change to the files read below.
    guard.add_replica(client, "local-tensors", prefix)
    if "config" in options:
        options = dict(options)
        config = copy.deepcopy(options.pop("config"))
    else:
        config, unused_options = transformers.AutoConfig.from_pretrained(
            directory, return_unused_kwargs=True, **options
        )
        file_options = "cache_dir", "local_files_only", "revision", "subfolder", "token"
        kept_names = {*unused_options, *file_options, "dtype", "trust_remote_code"}
        options = {name: value for name, value in options.items() if name in kept_names}
    for item in config, config.get_text_config(decoder=True):
        vars(item).pop("quantization_config", None)
    if model_class is None:
        class_name = next(iter(config.architectures or ()), "")
        model_class = getattr(transformers, class_name, transformers.AutoModelForCausalLM)

    sources: list[ServedSource] = []
    removed: list[tuple[torch.nn.Module, str, torch.nn.Parameter]] = []

    def remove_served_parameters(model: Any, files: list[str]) -> None:
        source = ServedSource(model, client, prefix)
        sources.append(source)
        _require_served_codes(files, source.tensor_names, prefix)
        ignored_keys = set(model._keys_to_ignore_on_load_unexpected or ())
        tied_names = {*model.all_tied_weights_keys}
        for module_name, module in model.named_modules():
            for name, parameter in list(module.named_parameters(recurse=False)):
                if (
                    source.find_banks(module_name, name)
                    and f"{module_name}.{name}" not in tied_names
                ):
                    removed.append((module, name, parameter))
                    del module._parameters[name]
                    setattr(module, name, parameter.detach())  # For `_init_weights`.
                    ignored_keys.add(_make_key_pattern(module_name))
        model._keys_to_ignore_on_load_unexpected = ignored_keys

    model, loading_info = model_class.from_pretrained(
        directory,
        config=config,
        quantization_config=_HookConfig(remove_served_parameters),
        output_loading_info=True,
        **options,
    )
    del model._keys_to_ignore_on_load_unexpected
    if missing_names := sorted(loading_info["missing_keys"]):
        raise make_invalid_argument(
            f"{type(model).__name__} needs {missing_names[0]} ({len(missing_names)} tensors in "
            f"all), which neither {directory} nor the server's --weights provides in a usable form"
        )
    for module, name, parameter in removed:
        delattr(module, name)
        module._parameters = {name: parameter} | module._parameters
    return LocalModel(model, client, sources[0], guard)


def _make_key_pattern(module_name: str) -> str:
    """Matches the module's codes and scales, which transformers would report as unexpected."""
    return rf"(^|\.){module_name.partition('.')[2] or module_name}\."


def _require_served_codes(files: Iterable[str], served_names: Iterable[str], prefix: str) -> None:
    """Rejects a quantized tensor that is not served, which would be loaded without its scales."""
    served_modules = {name.rpartition(".")[0] for name in served_names}
    for path in files:
        with safe_open(path, "pt") as file:
            for name in file.keys():  # noqa: SIM118 (the file is not a mapping)
                is_code = file.get_slice(name).get_dtype().startswith(_CODE_DTYPES)
                if is_code and name.rpartition(".")[0] not in served_modules:
                    raise make_invalid_argument(
                        f"{path} has the quantized tensor {name}, which the server does not serve "
                        f"under the prefix {prefix!r}; start it with --weights "
                        f"{prefix + '=' if prefix else ''}{os.path.dirname(path)}"
                    )
