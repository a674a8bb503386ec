"""Runs `narrowcast quantize`, which plans the conversion and writes the checkpoint."""

import json
import subprocess
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from .._program import find_program

FOUR_BIT_FORMATS = ("nvfp4", "fp4_planar")


@dataclass(frozen=True)
class PlannedWeight:
    """One row of the converter's plan. docs/checkpoints.md defines the fields."""

    name: str
    shape: tuple[int, ...]
    format: str
    block: tuple[int, int]
    rule: str | None
    source: str
    expert: int | None
    first_row: int
    transposed: bool
    scale_group: str
    fused_group: str
    output_bytes: int

    def slice_source(self, source: torch.Tensor) -> torch.Tensor:
        """Returns this weight as a view of its source tensor."""
        values = source if self.expert is None else source[self.expert]
        return (values.mT if self.transposed else values).narrow(-2, self.first_row, self.shape[-2])


# The weights that must have one format, such as q, k and v, or all experts of a layer.
FusedGroup = tuple[PlannedWeight, ...]


class ConverterError(ValueError):
    """The converter failed. The message is its standard error."""


@dataclass(frozen=True)
class Converter:
    input_directory: Path
    output_directory: Path
    flags: Sequence[str]

    def plan(self, extra_flags: Iterable[str] = ()) -> list[FusedGroup]:
        report = json.loads(self._run([*extra_flags, "--dry-run", "--json"], subprocess.PIPE))
        groups = defaultdict(list)
        for weight in map(_parse_weight, report["converted"]):
            groups[weight.fused_group].append(weight)
        return [tuple(group) for group in groups.values()]

    def describe_plan(self, as_json: bool) -> str:
        return self._run(["--dry-run", *["--json"] * as_json], subprocess.PIPE)

    def write(self, precomputed_directory: Path, extra_flags: Iterable[str], as_json: bool) -> str:
        """Returns the report. The converter's progress and errors go to standard error."""
        flags = [*extra_flags, f"--precomputed={precomputed_directory}", *["--json"] * as_json]
        return self._run(flags, None)

    def _run(self, flags: list[str], stderr: int | None) -> str:
        program = find_program()
        if program is None:
            raise ValueError("no `narrowcast` program is on PATH; install the platform wheel")
        paths = [self.input_directory.absolute(), self.output_directory.absolute()]
        command = [program, "quantize", *map(str, paths), *self.flags, *flags]
        result = subprocess.run(
            command, stdout=subprocess.PIPE, stderr=stderr, text=True, errors="replace"
        )
        if result.returncode:
            message = f"`narrowcast quantize` failed with status {result.returncode}"
            raise ConverterError((result.stderr or message).strip().removeprefix("narrowcast: "))
        return result.stdout


def _parse_weight(row: dict[str, Any]) -> PlannedWeight:
    return PlannedWeight(
        name=row["name"],
        shape=tuple(row["shape"]),
        format=row["format"],
        block=(row["block"][0], row["block"][1]),
        rule=row.get("rule"),
        source=row["source"],
        expert=row.get("expert"),
        first_row=row["first_row"],
        transposed=row["transposed"],
        scale_group=str(row["scale_group"]),
        fused_group=str(row["fused_group"]),
        output_bytes=row["output_bytes"],
    )
