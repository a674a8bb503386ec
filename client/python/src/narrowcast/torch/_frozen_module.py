"""The behaviour that RemoteLinear and RemoteExperts share: tensors that can only be read."""

from collections.abc import Callable, Iterable
from typing import Any

import torch

from ._read_only_weight import reject_weight_write


class FrozenModule(torch.nn.Module):
    """A module with tensors that are in its state dict but are not parameters."""

    _frozen_names: Iterable[str] = ()
    _dtype_probe: torch.Tensor  # `to` converts it, and the frozen tensors get its dtype and device.

    def _register_dtype_probe(self, like: torch.Tensor) -> None:
        probe = torch.empty(0, dtype=like.dtype, device=None if like.is_meta else like.device)
        self.register_buffer("_dtype_probe", probe, persistent=False)

    def _make_state_tensor(self, name: str) -> torch.Tensor:
        raise NotImplementedError

    def _make_loader(self, name: str) -> Callable[[torch.Tensor], torch.Tensor]:
        """Returns a function that reads a frozen tensor in its argument's dtype and device."""
        raise NotImplementedError

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self._frozen_names:
            reject_weight_write("an assignment")
        super().__setattr__(name, value)

    def named_modules(self, memo: Any = None, prefix: str = "", *args: Any, **kwargs: Any) -> Any:
        # PEFT copies a module into `modules_to_save` to train it, and `prefix` is the only sign.
        if "modules_to_save" in prefix.split("."):
            reject_weight_write(f"PEFT's modules_to_save ({prefix})")
        return super().named_modules(memo, prefix, *args, **kwargs)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        for name in self._frozen_names:
            destination[prefix + name] = self._make_state_tensor(name)
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        for name in self._frozen_names:
            tensor = state_dict.pop(prefix + name, None)  # torch passes a copy of the dict.
            if tensor is not None and not torch.equal(tensor, self._make_loader(name)(tensor)):
                args[-1].append(  # The last argument is torch's list of error messages.
                    f"{prefix}{name} differs from the weights on the server, which are frozen; "
                    "load the state before calling offload"
                )
        super()._load_from_state_dict(state_dict, prefix, *args)
