"""Selects the groups that `--bits` keeps in FP8."""

import math
import re
from collections.abc import Iterable, Sequence

from ._converter import FOUR_BIT_FORMATS, Converter, ConverterError, FusedGroup


def compute_mean_bits(groups: Sequence[FusedGroup]) -> float:
    """Returns the bits per converted weight, including scales."""
    return 8 * sum(map(_count_bytes, groups)) / _count_weights(groups)


class BitBudget:
    """Raises ValueError if `groups` exceed `bits`, or if the converter allows none in FP8."""

    def __init__(self, converter: Converter, groups: Sequence[FusedGroup], bits: float) -> None:
        self._spare_bytes = bits * _count_weights(groups) / 8 - sum(map(_count_bytes, groups))
        if self._spare_bytes < 0:
            minimum = math.ceil(compute_mean_bits(groups) * 1000) / 1000
            raise ValueError(f"--bits must be at least {minimum} for these formats, got {bits}")
        self._converter, self._groups, self._bits = converter, groups, bits
        self._refusal = "no weight has a 4-bit format"
        # Groups that differ only in their layer index cost the same, so one plan serves them all.
        examples = {_get_kind(group): group for group in groups}
        self._extra_bytes = {kind: self._plan_extra_bytes(item) for kind, item in examples.items()}
        if not any(self._extra_bytes.values()):
            raise ValueError(f"--bits cannot keep any layer in FP8: {self._refusal}")

    def select_overrides(
        self, groups: Sequence[FusedGroup], sensitivities: Sequence[float]
    ) -> list[str]:
        """Returns the converter's flags for the groups with the most sensitivity per added byte."""
        candidates = [
            (sensitivity / cost, cost, group)
            for group, sensitivity in zip(groups, sensitivities, strict=True)
            if (cost := self._extra_bytes[_get_kind(group)])
        ]
        spare_bytes, overrides = self._spare_bytes, []
        for _, cost, group in sorted(candidates, key=lambda candidate: -candidate[0]):
            if cost <= spare_bytes:
                spare_bytes -= cost
                overrides.append(_make_override(group))
        # The converter selects one FP8 block size for all groups, which can change their sizes.
        while compute_mean_bits(self._converter.plan(overrides)) > self._bits:
            overrides.pop()
        return overrides

    def _plan_extra_bytes(self, group: FusedGroup) -> int:
        """Returns 0 if the group cannot change to FP8 alone."""
        if group[0].format not in FOUR_BIT_FORMATS:
            return 0
        try:
            planned = self._converter.plan([_make_override(group)])
        except ConverterError as error:
            self._refusal = str(error)
            return 0
        if _count_weights(planned) != _count_weights(self._groups):
            self._refusal = "the converter would then leave weights dense"
            return 0
        return sum(map(_count_bytes, planned)) - sum(map(_count_bytes, self._groups))


def _make_override(group: FusedGroup) -> str:
    return f"--override={group[0].source}=fp8"


def _get_kind(group: FusedGroup) -> object:
    return tuple((re.sub(r"\.\d+\.", ".", w.name), w.shape, w.format) for w in group)


def _count_bytes(group: FusedGroup) -> int:
    return sum(weight.output_bytes for weight in group)


def _count_weights(groups: Iterable[FusedGroup]) -> int:
    return sum(math.prod(weight.shape) for group in groups for weight in group)
