"""The calibration pass: runs the model a unit at a time, and quantizes each unit's weights."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from .._error import Error
from ._converter import FusedGroup
from ._gradients import OutputGradients
from ._group_solver import GroupSolver
from ._hessians import HessianCollector, InputStatistics, WeightKey
from ._lockstep import start_passes
from ._progress import make_updater, show_progress
from ._state import State
from ._streamed_model import StreamedModel, Unit

# The share of a layer's progress bar that its forward pass gets. The solver gets the rest.
_FORWARD_SHARE = 0.75


def assign_groups(
    model: StreamedModel, groups: Sequence[FusedGroup]
) -> dict[Unit | None, list[FusedGroup]]:
    """Returns the groups by the unit that has their weights, or by None if no unit does."""
    units = {name: unit for unit in model.units for name in unit.list_parameter_names()}
    assigned = defaultdict(list)
    for group in groups:
        assigned[units.get(model.loader.targets.get(group[0].source, ""))].append(group)
    return dict(assigned)


@dataclass(frozen=True)
class Calibrator:
    model: StreamedModel
    windows: torch.Tensor
    solver: GroupSolver
    state: State
    gradients: OutputGradients | None

    def calibrate(self, groups: Sequence[FusedGroup]) -> None:
        """Writes those of `groups` that the state lacks."""
        missing = [group for group in groups if not self.state.has_group(group)]
        if not missing:
            return
        pending = assign_groups(self.model, missing)
        units = [unit for unit in self.model.units if unit.is_layer or unit in pending]
        last_index = max((i for i, unit in enumerate(units) if unit in pending), default=0)
        description = "calibrating" if len(missing) == len(groups) else "calibrating the rest"
        with (
            show_progress(description, last_index + 1) as progress,
            start_passes(self.model, self.windows) as passes,
        ):
            while pending.keys() - {None} and (unit := passes.get_next_unit()):
                unit_groups = pending.pop(unit, [])
                collector = self._make_collector(unit_groups)
                share = (_FORWARD_SHARE if unit_groups else 1) * (unit in units)
                passes.advance(unit, collector, make_updater(progress, share))
                for group in unit_groups:
                    on_matrix = make_updater(progress, (1 - share) / len(unit_groups))
                    self._write_group(group, collector.statistics, on_matrix)
            for unit_groups in pending.values():
                for group in unit_groups:
                    self._write_group(group, {}, make_updater(progress, 0))

    def _make_collector(self, groups: Sequence[FusedGroup]) -> HessianCollector:
        targets = self.model.loader.targets
        names = {targets[w.source] for group in groups for w in group if w.source in targets}
        gradient_norms: dict[str, torch.Tensor] = {}
        if self.gradients:
            for group in groups:
                gradient_norms |= self.gradients.read_token_norms(group)
        return HessianCollector(names, gradient_norms)

    def _write_group(
        self,
        group: FusedGroup,
        statistics: dict[WeightKey, InputStatistics],
        on_matrix: Callable[[float], None],
    ) -> None:
        try:
            tensors, fallbacks = self.solver.solve(group, statistics, on_matrix)
        except Error as error:
            raise Error(error.code, f"{group[0].name}: {error.message}") from error
        self.state.write_group(group, tensors, fallbacks)
