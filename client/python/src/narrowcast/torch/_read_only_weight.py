"""The tensors that stand for offloaded weights in eager code, compiled code and state dicts."""

from typing import Any, NoReturn, Self

import grpc
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from .._error import Error


def reject_weight_write(operation: str) -> NoReturn:
    raise Error(
        grpc.StatusCode.FAILED_PRECONDITION,
        f"cannot apply {operation} to a weight of a RemoteLinear or RemoteExperts, which is frozen "
        "on the server; merge adapters or change weights before offload, pass this layer in "
        "offload's exclude, or write to a clone() of the weight",
    )


class _ReadOnlyTensor(torch.Tensor):
    """A tensor that raises on every write.

    Its views, including `data`, are also read-only. Other operations return plain tensors.
    """

    __torch_function__ = torch._C._disabled_torch_function_impl

    def load_values(self) -> torch.Tensor:
        raise NotImplementedError

    @classmethod
    def _make_like(cls, metadata: torch.Tensor, device: torch.device) -> Any:
        # Autograd links a view to its base, which requires that neither is an inference tensor.
        with torch.inference_mode(False):
            return torch.Tensor._make_wrapper_subclass(
                cls,
                metadata.shape,
                strides=metadata.stride(),
                storage_offset=metadata.storage_offset(),
                dtype=metadata.dtype,
                device=device,
            )

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        parameters = func._schema.arguments
        values = dict(zip((p.name for p in parameters), args, strict=False)) | (kwargs or {})
        is_aliased = False
        for parameter in parameters:
            leaves = tree_leaves(values.get(parameter.name))
            if parameter.alias_info and any(isinstance(leaf, cls) for leaf in leaves):
                if parameter.alias_info.is_write:
                    reject_weight_write(func.overloadpacket.__name__)
                is_aliased = True
        # In inference mode, operators such as `to`, which may copy, arrive undecomposed.
        if is_aliased and (result := func.decompose(*args, **(kwargs or {}))) is not NotImplemented:
            return result
        args, kwargs = tree_map_only(cls, lambda tensor: tensor.load_values(), (args, kwargs or {}))
        result = func(*args, **kwargs)
        return tree_map_only(torch.Tensor, cls, result) if is_aliased else result

    # The methods below bypass the dispatcher.

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "data" or (name == "requires_grad" and value):
            reject_weight_write(f"an assignment of {name}")
        super().__setattr__(name, value)

    def requires_grad_(self, mode: bool = True) -> Self:
        self.requires_grad = mode
        return self

    def numpy(self, *, force: bool = False) -> Any:
        array = self.clone().numpy(force=force)
        array.flags.writeable = False
        return array

    def tolist(self) -> Any:
        return self.clone().tolist()

    def __dlpack__(self, **options: Any) -> Any:
        return self.clone().__dlpack__(**options)

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        return self.clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.clone().__reduce_ex__(protocol)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.load_values()!r})"


class CompiledWeight(_ReadOnlyTensor):
    """A read-only wrapper that torch.compile traces through. It removes unused `values`."""

    def __new__(cls, values: torch.Tensor) -> Any:
        weight = cls._make_like(values, values.device)
        weight._inner = values
        return weight

    def load_values(self) -> torch.Tensor:
        return self._inner

    def __tensor_flatten__(self) -> tuple[list[str], None]:
        return ["_inner"], None

    @staticmethod
    def __tensor_unflatten__(tensors: dict[str, torch.Tensor], *metadata: Any) -> Any:
        return CompiledWeight(tensors["_inner"])


class ReadOnlyWeight(_ReadOnlyTensor):
    """A read-only wrapper for eager code, which loads its values only when they are read."""

    def __new__(cls, tensor: torch.Tensor, device: Any = None, load_values: Any = None) -> Any:
        """Wraps `tensor`, or `load_values()` on `device` if `tensor` has only the metadata."""
        weight = cls._make_like(tensor, device or tensor.device)
        weight._loader = load_values or (lambda: tensor)
        return weight

    def load_values(self) -> torch.Tensor:
        return self._loader()


class StateDictWeight(ReadOnlyWeight):
    """A read-only wrapper that serializers can read and that `load_state_dict` can assign."""

    def data_ptr(self) -> int:
        return int(self.load_values().data_ptr())

    def untyped_storage(self) -> Any:
        return self.load_values().untyped_storage()

    def requires_grad_(self, mode: bool = True) -> Self:
        torch.Tensor.__setattr__(self, "requires_grad", mode)
        return self

    def __setattr__(self, name: str, value: Any) -> None:
        # `Parameter(tensor)` returns a detached view of a subclass, which it marks with this name.
        if name == "_is_param":
            parameter = torch.nn.Parameter(self.load_values().clone(), self.requires_grad)
            torch.utils.swap_tensors(self, parameter)
        else:
            super().__setattr__(name, value)
