"""Progress bars, on standard error."""

import sys
from collections.abc import Callable
from typing import Any

from tqdm import tqdm

_LOG_INTERVAL_SECONDS = 30


def show_progress(description: str, total: float) -> Any:
    """Returns a context manager with `update(amount=1)`. A log file gets few updates."""
    return tqdm(
        desc=description,
        total=total,
        bar_format="{l_bar}{bar}| {elapsed} elapsed, {remaining} left",
        mininterval=0.2 if sys.stderr.isatty() else _LOG_INTERVAL_SECONDS,
        maxinterval=_LOG_INTERVAL_SECONDS,
        smoothing=0,
    )


def make_updater(progress: Any, amount: float) -> Callable[[float], None]:
    """Returns a function that advances `progress` by a fraction of `amount`."""
    return lambda fraction: progress.update(min(fraction * amount, progress.total - progress.n))
