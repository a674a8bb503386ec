"""Recognizes dense feed-forward blocks by their forward pass, whatever their names."""

from dataclasses import dataclass

import torch

from ._formula import Formula, find_formula
from ._probing import InputGenerator, copy_structure, snapshot_attributes, try_forward

_MIN_SAMPLE_COUNT = 1024
_RELATIVE_TOLERANCE = 1e-5


@dataclass(frozen=True)
class MlpStructure:
    """How a module combines its linear children.

    Attributes:
        child_names: The name of each child, keyed by its parameter of `Client.mlp`.
        formula: What the module computes in evaluation mode.
        is_same_in_training: False if it differs in training mode, as it does with dropout.
    """

    child_names: dict[str, str]
    formula: Formula
    is_same_in_training: bool


class _LinearStub(torch.nn.Linear):
    """Records its input and returns random values, so that the real weights are not needed."""

    def __init__(self, layer: torch.nn.Linear, name: str, calls: list["_LinearStub"]) -> None:
        super().__init__(layer.in_features, layer.out_features, False, "meta", torch.float32)
        self.name, self._calls = name, calls

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        self._calls.append(self)
        self.input = input.clone()
        # The seed is constant, so each call takes a different part of one random sequence.
        shape = len(self._calls), *input.shape[:-1], self.out_features
        self.output = InputGenerator().make_values(shape)[-1]
        return self.output.clone()


def detect_mlp(module: torch.nn.Module) -> MlpStructure | None:
    """Returns None unless one Mlp call on the linear children equals `module`'s forward pass."""
    children = dict(module.named_children())
    layers = {name: child for name, child in children.items() if isinstance(child, torch.nn.Linear)}
    others = [child for name, child in children.items() if name not in layers]
    if len(layers) not in (2, 3) or module._parameters or module._buffers:
        return None
    if any(list(child.parameters()) or list(child.buffers()) for child in others):
        return None
    # T5 keeps its down projection in f32, because the hidden values overflow f16.
    if len({layer.weight.dtype for layer in layers.values()}) > 1:
        return None
    result = _probe_mlp(module, layers, is_training=False)
    if result is None:
        return None
    return MlpStructure(*result, _probe_mlp(module, layers, is_training=True) == result)


def _probe_mlp(
    module: torch.nn.Module, layers: dict[str, torch.nn.Linear], is_training: bool
) -> tuple[dict[str, str], Formula] | None:
    calls: list[_LinearStub] = []
    clone = copy_structure(module)
    for name, layer in layers.items():
        clone._modules[name] = _LinearStub(layer, name, calls)
    clone.train(is_training)
    submodules = [item for item in clone.modules() if not isinstance(item, _LinearStub)]
    initial_attributes = snapshot_attributes(submodules)
    narrowest = min(min(layer.in_features, layer.out_features) for layer in layers.values())
    row_count = max(2, _MIN_SAMPLE_COUNT // max(narrowest, 1))
    # The first layer to be called is not known yet, so each input width is tried.
    for width in dict.fromkeys(layer.in_features for layer in layers.values()):
        calls.clear()
        x = InputGenerator().make_values((2, row_count, width)).flip(-1)
        output = try_forward(clone, x.clone())
        if snapshot_attributes(submodules) != initial_attributes:
            return None  # An Mlp call would omit this side effect.
        if output is None or sorted(stub.name for stub in calls) != sorted(layers):
            continue
        *inputs, down = calls
        if all(stub.in_features == width and torch.equal(stub.input, x) for stub in inputs):
            return (
                _match_formula(module, inputs, down) if torch.equal(output, down.output) else None
            )
    return None


def _match_formula(
    module: torch.nn.Module, inputs: list[_LinearStub], down: _LinearStub
) -> tuple[dict[str, str], Formula] | None:
    hidden_shape = *inputs[0].output.shape[:-1], down.in_features
    if down.input.shape != hidden_shape:
        return None
    widths = [stub.out_features for stub in inputs]
    if widths == [down.in_features] * 2:
        assignments = [{"gate": gate, "up": up} for gate, up in (inputs, inputs[::-1])]
    elif widths in ([down.in_features], [2 * down.in_features]):
        assignments = [{"up" if widths == [down.in_features] else "gate_up": inputs[0]}]
    else:
        return None
    for stubs in assignments:
        outputs = {role: stub.output for role, stub in stubs.items()}

        def get_error(formula: Formula, outputs: dict[str, torch.Tensor] = outputs) -> float:
            if "gate_up" in outputs:
                gate, up = formula.split_gate_up(outputs["gate_up"])
            else:
                gate, up = outputs.get("gate"), outputs["up"]
            expected = formula.compute_hidden(gate, up)
            scale = expected.abs() + (1 if gate is None else 1 + up.abs())
            return float(((down.input - expected).abs() / scale).max()) / _RELATIVE_TOLERANCE

        if formula := find_formula(module, list(stubs) != ["up"], "gate_up" in stubs, get_error):
            return {role: stub.name for role, stub in stubs.items()} | {"down": down.name}, formula
    return None
