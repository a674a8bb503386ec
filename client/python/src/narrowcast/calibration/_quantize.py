"""`narrowcast-torch quantize`: plans a conversion, calibrates its weights, and writes it."""

import json
import os
from argparse import Namespace
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from .._client import Client
from .._connect import connect
from .._transport.endpoint import Tls
from ._bit_budget import BitBudget, compute_mean_bits
from ._calibrator import Calibrator
from ._checkpoint import Checkpoint, resolve_directory
from ._converter import Converter, FusedGroup
from ._gradients import OutputGradients
from ._group_solver import GroupSolver
from ._models import check_token_ids, get_window_length, load_config, load_tokenizer, select_device
from ._sampling import sample_windows
from ._sensitivity import SensitivityMeter
from ._state import State, open_state
from ._streamed_model import StreamedModel
from ._text import count_windows, read_windows

_CALL_TIMEOUT_SECONDS = 24 * 3600  # A wide layer takes many minutes on a small server.
_SENSITIVITY_PREFIX = b'{\n  "version": 1,\n  "format": '  # How `_write_sensitivities` starts.
_FALLBACKS = {
    "damping": "had a Hessian of low rank, which damping completed",
    "shrinkage": "had fewer tokens than columns, so shrinkage completed the Hessian",
    "diagonal": "had too few tokens, and used only the diagonal of the Hessian",
    "unweighted": "had only zeros as input, and used no weighting",
    "unreached": "had no tokens, and used no calibration",
}


def run_quantize(arguments: Namespace) -> None:
    directory, output = resolve_directory(arguments.input), Path(os.path.abspath(arguments.output))
    config = load_config(directory)
    if getattr(config, "quantization_config", None):
        raise ValueError(f"{arguments.input} is quantized; run `narrowcast dequantize` on it first")
    state_directory = output.with_name(f"{output.name}.calibration")
    if arguments.sensitivity:
        _check_sensitivity_path(arguments, [directory, output, state_directory])
    converter = Converter(directory, output, arguments.converter_flags)
    if arguments.dry_run:
        print(converter.describe_plan(arguments.json), end="")
        return
    groups = converter.plan()
    budget = BitBudget(converter, groups, arguments.bits) if arguments.bits else None
    model = StreamedModel(Checkpoint(directory), config, select_device(arguments.device))
    tokenizer, length = load_tokenizer(directory), get_window_length(config, arguments.window)
    count = count_windows(arguments.tokens, length)
    windows = read_windows(tokenizer, arguments.text, count, length) if arguments.text else None
    if windows is not None:
        check_token_ids(windows, config)

    with _connect_to_server(arguments) as client:
        groups = _select_calibrated(client, groups)
        inputs = [_describe_inputs(client, model, arguments), groups, count, length]
        inputs.append(None if windows is None else windows.tolist())
        with open_state(state_directory, inputs) as state:
            if windows is None:
                token_ids = state.load_or_compute(
                    "sampled_tokens",
                    lambda: sample_windows(model, tokenizer, count, length).tolist(),
                )
                windows = torch.tensor(token_ids)
            gradients = None
            if arguments.gradients:
                gradients = OutputGradients(model, windows, state, groups)
            solver = GroupSolver(client, model, arguments.activations, gradients)
            calibrator = Calibrator(model, windows, solver, state, gradients)
            overrides = []
            if budget or arguments.sensitivity:
                sensitivities = _measure_sensitivities(client, calibrator, groups)
                if arguments.sensitivity:
                    _write_sensitivities(arguments.sensitivity, groups, sensitivities)
                if budget:
                    overrides = budget.select_overrides(groups, sensitivities)
            plan = converter.plan(overrides)
            groups = _select_calibrated(client, plan)
            calibrator.calibrate(groups)
            state.remove_other_groups(groups)
            summary = {
                "tokens": windows.numel(),
                "bits": compute_mean_bits(plan),
                "fp8_groups": len(overrides),
                "gradient_weights": sum(
                    bool(gradients and gradients.has_weight(weight))
                    for group in groups
                    for weight in group
                ),
                "fallbacks": _collect_fallbacks(state, groups),
            }
            report = converter.write(state.codes_directory, overrides, arguments.json)
    if arguments.json:
        print(json.dumps(json.loads(report) | {"calibration": summary}, indent=2))
    else:
        print(report + _format_summary(summary, arguments))


def _check_sensitivity_path(arguments: Namespace, directories: list[Path]) -> None:
    path = arguments.sensitivity
    for other in *directories, *(arguments.text or []):
        if any(p.is_relative_to(other.resolve()) for p in (path.parent.resolve(), path.resolve())):
            raise ValueError(f"--sensitivity {path} would modify {other}; select another path")
    if path.is_file() and not arguments.force:
        with path.open("rb") as file:
            if file.read(len(_SENSITIVITY_PREFIX)) != _SENSITIVITY_PREFIX:
                raise ValueError(f"{path} exists and is not a sensitivity file; pass --force")


def _connect_to_server(arguments: Namespace) -> Client:
    if arguments.server is None:
        return connect(timeout=_CALL_TIMEOUT_SECONDS)
    tls = Tls(
        ca=arguments.tls_ca,
        cert=arguments.client_cert,
        key=arguments.client_key,
        server_name=arguments.tls_server_name,
    )
    token_file = arguments.token_file
    return connect(
        arguments.server,
        token=Path(token_file).read_text() if token_file else os.environ.get("NARROWCAST_TOKEN"),
        tls=tls if arguments.tls or tls != Tls() else None,
        insecure=arguments.insecure,
        timeout=_CALL_TIMEOUT_SECONDS,
    )


def _select_calibrated(client: Client, groups: Sequence[FusedGroup]) -> list[FusedGroup]:
    formats = [info.name for info in client.info.formats if info.supports_calibration]
    if not formats:
        raise ValueError(f"the server's version, {client.info.version}, cannot calibrate; upgrade")
    if selected := [group for group in groups if group[0].format in formats]:
        return selected
    raise ValueError(f"--format must be one of {', '.join(formats)}; got {groups[0][0].format}")


def _describe_inputs(client: Client, model: StreamedModel, arguments: Namespace) -> Any:
    """Returns what the results depend on, other than the plan and the tokens."""
    paths = {*model.checkpoint.shards.values(), model.checkpoint.directory / "config.json"}
    files = [(p.resolve(), p.stat().st_size, p.stat().st_mtime_ns) for p in sorted(paths)]
    sources = [path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py"))]
    return files, sources, client.info.version, arguments.activations, arguments.gradients


def _measure_sensitivities(
    client: Client, calibrator: Calibrator, groups: Sequence[FusedGroup]
) -> list[float]:
    def measure() -> list[float]:
        calibrator.calibrate(groups)
        model, has_row_feedback = calibrator.model, calibrator.gradients is not None
        meter = SensitivityMeter(client, model, calibrator.state, groups, has_row_feedback)
        return meter.measure(calibrator.windows)

    return calibrator.state.load_or_compute("sensitivities", measure)


def _write_sensitivities(
    path: Path, groups: Sequence[FusedGroup], sensitivities: Sequence[float]
) -> None:
    rows = [
        {"tensors": sorted({weight.source for weight in group}), "sensitivity": sensitivity}
        for group, sensitivity in zip(groups, sensitivities, strict=True)
    ]
    document = {"version": 1, "format": groups[0][0].format, "groups": rows}
    path.write_text(json.dumps(document, indent=2) + "\n")


def _collect_fallbacks(state: State, groups: Sequence[FusedGroup]) -> dict[str, list[str]]:
    names = defaultdict(list)
    for group in groups:
        with state.open_group(group) as file:
            for name, fallback in sorted((file.metadata() or {}).items()):
                names[fallback].append(name)
    return dict(names)


def _format_summary(summary: dict[str, Any], arguments: Namespace) -> str:
    origin = "of text" if arguments.text else "sampled from the model"
    lines = [f"Calibrated on {summary['tokens']} tokens {origin}."]
    if arguments.gradients:
        lines.append(f"{summary['gradient_weights']} weights used gradients.")
    if group_count := summary["fp8_groups"]:
        lines.append(f"{group_count} groups are in FP8, for {summary['bits']:.3f} bits per weight.")
    for fallback, names in summary["fallbacks"].items():
        subject = names[0] + (f" and {len(names) - 1} more" if len(names) > 1 else "")
        lines.append(f"{subject} {_FALLBACKS[fallback]}.")
    return "\n".join(lines)
