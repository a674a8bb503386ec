"""Runs many forward passes in lockstep, so that each unit is loaded once for all of them.

Each pass runs the model's own code on a thread, as a coroutine that is suspended at every call of
a unit. Nothing is assumed about what the model passes between layers. One thread runs at a time.
"""

import queue
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

from ._products import Observer
from ._streamed_model import StreamedModel, Unit, run_unit

_BATCH_TOKENS = 2048
_CANCELLED = object()


class _UnitCall(NamedTuple):
    unit: Unit
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class _ForwardPass(threading.Thread):
    def __init__(self, model: Any, batch: torch.Tensor) -> None:
        super().__init__(daemon=True)
        self.call: _UnitCall | None = None  # None after the pass has finished.
        self._model, self._batch = model, batch
        self._calls: queue.SimpleQueue[_UnitCall | Exception | None] = queue.SimpleQueue()
        self._results: queue.SimpleQueue[Any] = queue.SimpleQueue()

    def run(self) -> None:
        # The setting is per thread. It avoids one idle OpenMP team for each pass.
        torch.set_num_threads(1)
        try:
            with torch.no_grad():
                self._model(input_ids=self._batch, use_cache=False)
            self._calls.put(None)
        except Exception as error:
            self._calls.put(error)

    def suspend(self, call: _UnitCall) -> Any:
        """Runs on the thread of the pass, and returns the result that `resume` is given."""
        self._calls.put(call)
        result = self._results.get()
        if result is _CANCELLED:
            raise CancelledError
        return result

    def resume(self, result: Any) -> None:
        self._results.put(result)
        self.wait_for_call()

    def wait_for_call(self) -> None:
        call = self._calls.get()
        if isinstance(call, Exception):
            raise call
        self.call = call

    def cancel(self) -> None:
        self._results.put(_CANCELLED)
        self.join()


def _suspend_current_pass(unit: Unit, *args: Any, **kwargs: Any) -> Any:
    forward_pass = threading.current_thread()
    assert isinstance(forward_pass, _ForwardPass)
    return forward_pass.suspend(_UnitCall(unit, args, kwargs))


class LockstepPasses:
    """The suspended forward passes of all batches."""

    def __init__(self, model: StreamedModel, passes: list[_ForwardPass]) -> None:
        self._model, self._passes = model, passes

    def get_next_unit(self) -> Unit | None:
        return next((item.call.unit for item in self._passes if item.call), None)

    def advance(self, unit: Unit, observe: Observer, on_batch: Callable[[float], Any]) -> None:
        """Runs `unit` on every batch. `on_batch` gets the batch's fraction of the work."""
        with self._model.load_unit(unit) as parameters:
            for item in self._passes:
                if item.call and item.call.unit is unit:
                    item.resume(
                        run_unit(unit, parameters, observe, *item.call.args, **item.call.kwargs)
                    )
                on_batch(1 / len(self._passes))


@contextmanager
def start_passes(model: StreamedModel, windows: torch.Tensor) -> Iterator[LockstepPasses]:
    passes: list[_ForwardPass] = []
    thread_count = torch.get_num_threads()
    with model.intercept_units(_suspend_current_pass), torch.no_grad():
        try:
            for batch in windows.split(max(_BATCH_TOKENS // windows.shape[1], 1)):
                forward_pass = _ForwardPass(model.model, batch.to(model.device))
                forward_pass.start()
                passes.append(forward_pass)
                forward_pass.wait_for_call()
            torch.set_num_threads(thread_count)
            yield LockstepPasses(model, passes)
        finally:
            for forward_pass in passes:
                forward_pass.cancel()
