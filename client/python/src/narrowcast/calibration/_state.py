"""The directory of intermediate results, from which an interrupted run resumes."""

import fcntl
import hashlib
import json
import os
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import torch
from safetensors import safe_open
from safetensors.torch import save

from ._converter import FusedGroup

_FINGERPRINT_FILE = "fingerprint"

T = TypeVar("T")


class State:
    """Each file is written atomically. `codes_directory` is the converter's `--precomputed`."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.codes_directory = directory / "codes"
        self.codes_directory.mkdir(exist_ok=True)

    def load_or_compute(self, name: str, compute: Callable[[], T]) -> T:
        """Returns the result of `compute`, which is cached as JSON."""
        path = self.directory / f"{name}.json"
        if not path.exists():
            self._write_file(path, json.dumps(compute()).encode())
        result: T = json.loads(path.read_bytes())
        return result

    def write_tensors(self, key: str, tensors: dict[str, torch.Tensor]) -> None:
        self._write_file(self.directory / _make_file_name(key), save(tensors))

    def open_tensors(self, key: str) -> Any:
        return safe_open(self.directory / _make_file_name(key), "pt")

    def has_group(self, group: FusedGroup) -> bool:
        return self._get_path(group).exists()

    def write_group(
        self, group: FusedGroup, tensors: dict[str, torch.Tensor], fallbacks: Mapping[str, str]
    ) -> None:
        self._write_file(self._get_path(group), save(tensors, dict(fallbacks) or None))

    def open_group(self, group: FusedGroup) -> Any:
        """Returns the open file, whose metadata has the fallback of each weight that needed one."""
        return safe_open(self._get_path(group), "pt")

    def remove_other_groups(self, groups: Sequence[FusedGroup]) -> None:
        for path in set(self.codes_directory.iterdir()) - set(map(self._get_path, groups)):
            path.unlink()

    def _get_path(self, group: FusedGroup) -> Path:
        key = repr([(weight.name, weight.format, weight.block) for weight in group])
        return self.codes_directory / _make_file_name(key)

    def _write_file(self, path: Path, data: bytes) -> None:
        temporary = self.directory / "partial"
        with temporary.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)


def _make_file_name(key: str) -> str:
    return f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.safetensors"


@contextmanager
def open_state(directory: Path, inputs: Any) -> Iterator[State]:
    """Keeps earlier results only if `inputs` has the same repr. Removes `directory` on success."""
    fingerprint = hashlib.sha256(repr(inputs).encode()).hexdigest().encode()
    directory.mkdir(parents=True, exist_ok=True)
    marker = directory / _FINGERPRINT_FILE
    if directory.is_symlink() or (not marker.exists() and any(directory.iterdir())):
        raise ValueError(f"{directory} is needed for intermediate results but exists; rename it")
    with marker.open("a+b", buffering=0) as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ValueError(f"another process is using {directory}; wait for it") from None
        if marker.read_bytes() != fingerprint:
            file.truncate(0)
            _remove_results(directory)
            file.write(fingerprint)
        yield State(directory)
        _remove_results(directory)
        marker.unlink()
        directory.rmdir()


def _remove_results(directory: Path) -> None:
    for path in list(directory.iterdir()):
        if path.is_dir():
            shutil.rmtree(path)
        elif path.name != _FINGERPRINT_FILE:
            path.unlink()
