"""Recognizes modules that store a layer's experts as stacked parameters, as in transformers."""

import copy
import inspect
from dataclasses import dataclass

import torch

from ._formula import Formula, find_formula
from ._probing import InputGenerator, copy_structure, try_forward

# The probe keeps the expert count and the model's width, which a forward pass usually reads from
# attributes, and shrinks each expert to this many hidden values.
_PROBE_HIDDEN_SIZE = 16
_MIN_PROBE_ROWS = 64
_RELATIVE_TOLERANCE = 1e-5
_FLOAT_DTYPES = torch.float32, torch.bfloat16, torch.float16, torch.float64


@dataclass(frozen=True)
class ExpertsStructure:
    """The parameters and the forward pass of an experts module.

    Attributes:
        shapes: `[experts, out, in]` of "gate_up" or "up", and of "down". The parameters are named
            "KEY_proj", and their optional biases "KEY_proj_bias".
        is_transposed: Whether the parameters are `[experts, in, out]`.
        argument_names: Those of `forward`: the input, the expert indices and the routing weights.
            With only an input, as in Llama 4, the experts divide its rows equally, in order.
    """

    shapes: dict[str, tuple[int, int, int]]
    is_transposed: bool
    argument_names: tuple[str, ...]
    formula: Formula


def is_experts_module(name: str, module: torch.nn.Module) -> bool:
    is_stacked = any(p is not None and p.dim() == 3 for p in module._parameters.values())
    return is_stacked and "expert" in f"{name} {type(module).__name__}".lower()


class ExpertsDetector:
    """Probes only the first of the modules that have equal types, shapes and attributes."""

    def __init__(self) -> None:
        self._results: dict[str, ExpertsStructure | str] = {}

    def detect_experts(self, module: torch.nn.Module) -> ExpertsStructure | str:
        """Returns the structure of `module`, or the reason why an Mlp call cannot replace it."""
        shapes = [(name, parameter.shape) for name, parameter in module.named_parameters()]
        attributes = [
            (name, value if isinstance(value, int | float | str) else id(value))
            for child in module.modules()
            for name, value in [("type", type(child)), *vars(child).items()]
            if not name.startswith("_")
        ]
        key = repr((shapes, attributes))
        if key not in self._results:
            self._results[key] = _detect_experts(module)
        return self._results[key]


def _detect_experts(module: torch.nn.Module) -> ExpertsStructure | str:
    names = {name for name, _ in (*module.named_parameters(), *module.named_buffers())}
    up_role = "gate_up" if "gate_up_proj" in names else "up"
    weight_names = {f"{up_role}_proj", "down_proj"}
    if names - {f"{name}_bias" for name in weight_names} != weight_names:
        return f"its tensors are {', '.join(sorted(names))}, not gate_up_proj and down_proj"
    if module.get_parameter("down_proj").dtype not in _FLOAT_DTYPES:
        return "its weights are already quantized; load the model with from_pretrained"
    parameters = inspect.signature(module.forward).parameters
    if len(parameters) not in (1, 3):
        return f"its forward pass takes {', '.join(parameters)}, not inputs, indices and weights"
    for is_transposed in False, True:
        shapes = _get_shapes(module, up_role, is_transposed)
        if shapes and (formula := _probe_experts(module, shapes, is_transposed, len(parameters))):
            return ExpertsStructure(shapes, is_transposed, tuple(parameters), formula)
    return f"the forward pass of {type(module).__name__} matches no formula of the Mlp call"


def _get_shapes(
    module: torch.nn.Module, up_role: str, is_transposed: bool
) -> dict[str, tuple[int, int, int]] | None:
    up, down = module.get_parameter(f"{up_role}_proj"), module.get_parameter("down_proj")
    if up.dim() != 3 or down.dim() != 3:
        return None
    up_shape, down_shape = ((w.mT if is_transposed else w).shape for w in (up, down))
    expert_count, width, hidden_size = down_shape
    expected = expert_count, hidden_size * (2 if up_role == "gate_up" else 1), width
    shapes = {up_role: expected, "down": (expert_count, width, hidden_size)}
    for role, shape in shapes.items():
        bias = getattr(module, f"{role}_proj_bias", None)
        if bias is not None and bias.shape != shape[:2]:
            return None
    return shapes if up_shape == expected and min(expected) > 0 else None


def _probe_experts(
    module: torch.nn.Module,
    shapes: dict[str, tuple[int, int, int]],
    is_transposed: bool,
    argument_count: int,
) -> Formula | None:
    """Compares the forward pass with each formula, on random weights that are small integers.

    The gate and up projections are then exact in f32, whatever the order of their sums.
    """
    (up_role, _), (expert_count, width, _) = shapes, shapes["down"]
    up_size = _PROBE_HIDDEN_SIZE * (2 if up_role == "gate_up" else 1)
    generator, clone = InputGenerator(), copy_structure(module)
    weights, biases = {}, {}
    for role, rows, cols in (up_role, up_size, width), ("down", width, _PROBE_HIDDEN_SIZE):
        # The experts are overlapping windows of one buffer, which bounds the memory.
        values = generator.make_integers((rows * cols + expert_count,), -1, 1)
        weights[role] = values.as_strided((expert_count, rows, cols), (1, cols, 1))
        clone._parameters[f"{role}_proj"] = weights[role].mT if is_transposed else weights[role]
        biases[role] = values.new_zeros(expert_count, rows)
        if getattr(module, f"{role}_proj_bias", None) is not None:
            biases[role] = generator.make_integers((expert_count, rows), -2, 2)
            clone._parameters[f"{role}_proj_bias"] = biases[role]
    if hasattr(getattr(module, "config", None), "_experts_implementation"):
        clone.config = copy.deepcopy(module.config)
        clone.config._experts_implementation = "eager"  # The others need particular strides.

    rows_per_expert = -(-_MIN_PROBE_ROWS // expert_count)
    row_count = expert_count * rows_per_expert
    scales = generator.make_magnitudes((row_count, 1)) / 2 ** (width.bit_length() // 2)
    x = generator.make_integers((row_count, width), -2, 2) * scales
    indices = torch.arange(row_count, device="cpu")[:, None] // rows_per_expert
    routing_weights = x.new_ones(row_count, 1)
    if argument_count == 3:
        indices = torch.cat([indices, (indices + 1) % expert_count], 1)[:, :expert_count].flip(0)
        routing_weights = generator.make_integers(tuple(indices.shape), 1, 8) / 8
    inputs = (x.clone(), indices, routing_weights)[:argument_count]
    outputs = [try_forward(clone.train(is_training), *inputs) for is_training in (False, True)]
    actual, training_output = outputs
    if actual is None or training_output is None or actual.shape != x.shape:
        return None
    if not torch.equal(actual, training_output):
        return None

    def project(role: str, operand: torch.Tensor) -> torch.Tensor:
        result = biases[role][indices]
        for expert in range(expert_count):
            is_selected = indices == expert
            result[is_selected] += operand[is_selected] @ weights[role][expert].T
        return result

    with torch.autocast("cpu", enabled=False):
        projected = project(up_role, x[:, None].expand(-1, indices.shape[1], -1))
        # A few output columns rank the formulas, because the cost of each grows with the width.
        down = weights["down"][:, :_MIN_PROBE_ROWS]

        def compute_hidden(formula: Formula) -> torch.Tensor:
            if up_role == "up":
                return formula.compute_hidden(None, projected)
            return formula.compute_hidden(*formula.split_gate_up(projected))

        def get_output_error(terms: torch.Tensor) -> float:
            expected = (terms * routing_weights[..., None]).sum(1)
            difference = (actual[:, : expected.shape[1]] - expected).abs().amax(1)
            scale = terms.abs().amax((1, 2)) + projected.abs().amax((1, 2)) + 1
            return float((difference / scale).max()) / _RELATIVE_TOLERANCE

        def get_error(formula: Formula) -> float:
            terms = (down[indices] @ compute_hidden(formula)[..., None])[..., 0]
            return get_output_error(terms + biases["down"][:, :_MIN_PROBE_ROWS][indices])

        formula = find_formula(module, up_role == "gate_up", up_role == "gate_up", get_error)
        if formula is None or not get_output_error(project("down", compute_hidden(formula))) < 1:
            return None
    return formula
