"""A layer's routed experts, with their weights on a server."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch

from .._operations.banks import Bank
from . import _operators
from ._expert_detection import ExpertsStructure
from ._frozen_module import FrozenModule
from ._read_only_weight import ReadOnlyWeight, StateDictWeight, reject_weight_write
from ._remote_weights import ExpertStack, MlpCall

_SKIPPED_EXPERT = -1


class RemoteExperts(FrozenModule):
    """The module with which `offload` replaces a module of stacked experts.

    It takes the arguments of the original module, and makes one Mlp call. Gradients flow to the
    input and the routing weights. The weights and biases are frozen, and are readable under their
    original names, as attributes and in `state_dict`.
    """

    def __init__(
        self,
        original: torch.nn.Module,
        structure: ExpertsStructure,
        stacks: Mapping[str, ExpertStack],
    ) -> None:
        super().__init__()
        for name, value in vars(original).items():  # A parent module may read `num_experts`.
            if not name.startswith("_") and isinstance(value, int | float | str):
                setattr(self, name, value)
        parameters = dict(original.named_parameters())
        self._structure = structure
        self._shapes = {name: parameter.shape for name, parameter in parameters.items()}
        self._frozen_names = tuple(parameters)
        self._register_dtype_probe(parameters["down_proj"])
        self._bound = BoundExperts(structure, stacks, parameters)

    @property
    def banks(self) -> dict[str, Bank]:
        """The bank of each projection, keyed by its parameter of `Client.mlp`."""
        return {role: stack.bank for role, stack in self._bound.stacks.items()}

    def forward(self, *args: torch.Tensor, **kwargs: torch.Tensor) -> torch.Tensor:
        names = self._structure.argument_names
        if len(args) + len(kwargs) != len(names):
            raise TypeError(f"RemoteExperts takes the arguments {', '.join(names)}")
        if kwargs:
            args += tuple(kwargs[name] for name in names[len(args) :])
        if len(args) == 3:
            return self._bound.compute(*args)
        expert_count, width, _ = self._structure.shapes["down"]
        x = args[0].reshape(-1, width)
        indices = torch.arange(x.shape[0], device=x.device) // max(x.shape[0] // expert_count, 1)
        if self._bound.maps_zero_to_zero:  # Llama 4 passes zeros to the experts that it skips.
            indices = indices.where(x.any(1), _SKIPPED_EXPERT)
        return self._bound.compute(x, indices[:, None], x.new_ones(x.shape[0], 1))

    def __getattr__(self, name: str) -> Any:
        if name in self.__dict__.get("_frozen_names", ()):
            return self._wrap_tensor(name, ReadOnlyWeight)
        return super().__getattr__(name)

    # PEFT's `target_parameters` would skip absent parameters with only a warning. So this module
    # lists its weights to a direct query, and rejects the wrapper that PEFT then puts around it.

    def named_parameters(self, prefix: str = "", *args: Any, **kwargs: Any) -> Any:
        for name in self._frozen_names:
            yield f"{prefix}.{name}" if prefix else name, getattr(self, name)

    def named_modules(self, memo: Any = None, prefix: str = "", *args: Any, **kwargs: Any) -> Any:
        if prefix.endswith(".base_layer"):
            reject_weight_write(f"PEFT's target_parameters ({prefix.removesuffix('.base_layer')})")
        return super().named_modules(memo, prefix, *args, **kwargs)

    def extra_repr(self) -> str:
        expert_count, width, hidden_size = self._structure.shapes["down"]
        return (
            f"experts={expert_count}, features={width}, hidden_features={hidden_size}, "
            f"activation={self._structure.formula.activation}, format={self.banks['down'].format}"
        )

    def _make_loader(self, name: str) -> Callable[[torch.Tensor], torch.Tensor]:
        return functools.partial(self._bound.read_tensor, name)

    def _make_state_tensor(self, name: str) -> torch.Tensor:
        # It is lazy, because PEFT reads the whole state dict to save only an adapter.
        return self._wrap_tensor(name, StateDictWeight)

    def _wrap_tensor(self, name: str, wrapper: type[ReadOnlyWeight]) -> Any:
        probe, load_values = self._dtype_probe, self._make_loader(name)
        metadata = torch.empty(self._shapes[name], dtype=probe.dtype, device="meta")
        return wrapper(metadata, probe.device, functools.cache(lambda: load_values(probe)))


class BoundExperts:
    """One version of a layer's expert weights, and the calls on them.

    Args:
        stacks: "down", and "gate_up", "up", or "gate" and "up".
        tensors: The original module's parameters by name, of which only the biases are read.
    """

    def __init__(
        self,
        structure: ExpertsStructure,
        stacks: Mapping[str, ExpertStack],
        tensors: Mapping[str, torch.Tensor],
    ) -> None:
        self.stacks, self._structure = dict(stacks), structure
        with torch.inference_mode(False):
            self.biases = {
                name: tensor.detach().to("cpu", copy=True)
                for name, tensor in tensors.items()
                if name.endswith("_bias")
            }
        self._role_biases = {name.removesuffix("_proj_bias"): b for name, b in self.biases.items()}
        if "gate" in stacks and "gate_up" in self._role_biases:
            gate_bias, up_bias = self._role_biases.pop("gate_up").chunk(2, -1)
            self._role_biases |= {"gate": gate_bias, "up": up_bias}
        # With a gate, the gradient at zero is also zero.
        self.maps_zero_to_zero = (
            "gate_up" in structure.shapes and not self.biases and not structure.formula.up_offset
        )
        client, affinity = stacks["down"].client, stacks["down"].bank.affinity
        banks = {role: stack.bank for role, stack in stacks.items()}
        for role, bias in self._role_biases.items():
            banks[f"{role}_bias"] = client.load(bias, affinity=affinity)
        self._call = MlpCall(client, structure.formula, banks)
        self._call_handle = _operators.make_handle(self._call)
        self._handles = {role: _operators.make_handle(stack) for role, stack in stacks.items()}
        self._row_counts = {role: stack.bank.shape[1] for role, stack in stacks.items()}

    def compute(
        self, x: torch.Tensor, indices: torch.Tensor, routing_weights: torch.Tensor
    ) -> torch.Tensor:
        if not _operators.needs_operator(x) and not _operators.needs_operator(routing_weights):
            return self._call.compute(x, experts=indices, routing_weights=routing_weights)
        if _operators.is_compiling_inference(x, routing_weights):
            width = self._row_counts["down"]
            output: torch.Tensor = _operators.mlp(
                x, self._call_handle, width, indices, routing_weights
            )
            return output
        return self._compute_differentiably(x, indices, routing_weights)

    def _compute_differentiably(
        self, x: torch.Tensor, indices: torch.Tensor, routing_weights: torch.Tensor
    ) -> torch.Tensor:
        """Makes one call for each projection, with the roundings of the Mlp call."""
        formula, top_k = self._structure.formula, indices.shape[-1]
        indices = indices.reshape(-1)
        is_skipped = (indices == _SKIPPED_EXPERT)[:, None]
        indices = indices.masked_fill(is_skipped[:, 0], 0)

        def project(role: str, operand: torch.Tensor) -> torch.Tensor:
            handle, row_count = self._handles[role], self._row_counts[role]
            y: torch.Tensor = _operators.expert_linear(operand, handle, indices, row_count)
            bias = self._role_biases.get(role)
            return y if bias is None else y + bias.to(y.device)[indices]

        rows = x.reshape(-1, x.shape[-1]).repeat_interleave(top_k, 0)
        if "gate_up" in self._handles:
            gate, up = formula.split_gate_up(project("gate_up", rows))
        else:
            gate = project("gate", rows) if "gate" in self._handles else None
            up = project("up", rows)
        terms = project("down", formula.compute_hidden(gate, up).to(x.dtype))
        terms = (terms * routing_weights.reshape(-1, 1)).masked_fill(is_skipped, 0)
        return terms.view(*x.shape[:-1], top_k, terms.shape[-1]).sum(-2).to(x.dtype)

    def read_tensor(self, name: str, like: torch.Tensor) -> torch.Tensor:
        """Returns the original module's parameter `name`, with the dtype and device of `like`."""
        with torch.inference_mode(False):
            if name in self.biases:
                return self.biases[name].to(like.device, like.dtype, copy=True)
            role = name.removesuffix("_proj")
            roles = [role] if role in self.stacks else ["gate", "up"]
            values = torch.cat([self.stacks[role].dequantize(like.dtype) for role in roles], 1)
            values = values.mT if self._structure.is_transposed else values
            return values.contiguous().to(like.device)
