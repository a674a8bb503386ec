"""Collects the timings that steps print, and formats them as Markdown tables."""

import re
import threading
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from cases import CaseLists

# A step exits with this status, after printing the reason, if it does not apply to the machine.
SKIPPED_STATUS = 77
TIMING_PATTERN = re.compile(r"^([\d.e+-]+)\t(\d+)\t([^\t\n]*)\t([^\t\n]+)\n", re.MULTILINE)
SERVERS = ["cuda", "auto", "cpu"]

Row = dict[str, str]  # Maps a column's title to its cell.


def print_timing(seconds: float, device: str, case: str) -> None:
    """Prints a line in the format of gpu_bench, with no byte count."""
    print(f"{seconds:g}\t0\t{device}\t{case}", flush=True)


@dataclass(frozen=True)
class Timing:
    seconds: float
    byte_count: int
    device: str

    @property
    def gigabytes_per_second(self) -> float:
        return self.byte_count / self.seconds / 1e9


def format_table(title: str, rows: Iterable[Row]) -> str:
    """Omits the rows and columns that have no result. The first column labels a row."""
    rows = [row for row in rows if any(list(row.values())[1:])]
    if not rows:
        return ""
    columns = [column for column in rows[0] if any(row[column] for row in rows)]
    lines = [columns, ["---"] + ["---:"] * (len(columns) - 1)]
    lines += [[row[column] or "-" for column in columns] for row in rows]
    return f"## {title}\n\n" + "".join(f"| {' | '.join(cells)} |\n" for cells in lines) + "\n"


class Report:
    """Rewrites its file after every change. Thread-safe."""

    def __init__(self, path: Path, cases: CaseLists) -> None:
        self._path = path
        self._cases = cases
        self._timings: dict[str, dict[str, Timing]] = {}  # By step name, then by case.
        self._results: list[Row] = []
        self._lock = threading.Lock()

    def add_timings(self, step: str, log: str) -> None:
        timings = {
            case: Timing(float(seconds), int(byte_count), device)
            for seconds, byte_count, device, case in TIMING_PATTERN.findall(log)
        }
        with self._lock:
            if timings != self._timings.get(step, {}):
                self._timings[step] = timings
                self._write_file()

    def add_result(self, step: str, result: str, seconds: float) -> None:
        with self._lock:
            devices = {timing.device for timing in self._timings.get(step, {}).values()}
            row = {"Step": step, "Result": result, "Seconds": f"{seconds:.0f}"}
            self._results.append(row | {"Ran on": ", ".join(sorted(devices))})
            self._write_file()

    def format_markdown(self) -> str:
        tables = {
            "Linear, us": self._make_linear_rows("linear", self._cases.linear),
            "Mlp, us": self._make_linear_rows("mlp", self._cases.mlp),
            "Codecs, us": self._make_codec_rows(),
            "Host memory, one caller, transfers included, us": self._make_host_rows(),
            "Steps": iter(self._results),
        }
        return "".join(format_table(title, rows) for title, rows in tables.items())

    def _write_file(self) -> None:
        temp_path = self._path.with_suffix(".tmp")
        temp_path.write_text(self.format_markdown())
        temp_path.replace(self._path)

    def _find_timing(self, step: str, case: str) -> Timing | None:
        return self._timings.get(step, {}).get(case)

    def _format_micros(self, step: str, case: str) -> str:
        timing = self._find_timing(step, case)
        return f"{timing.seconds * 1e6:.1f}" if timing else ""

    def _format_bandwidth(self, step: str, case: str) -> str:
        timing = self._find_timing(step, case)
        return f"{timing.gigabytes_per_second:.0f}" if timing else ""

    def _make_linear_rows(self, step: str, cases: list[str]) -> Iterator[Row]:
        for case in cases:
            row = {"Case": case}
            baseline = self._find_timing("torch", case)
            for kernel, name in ("Default", step), ("mma.sync", f"{step}-mma-sync"):
                timing = self._find_timing(name, case)
                speedup = f"{baseline.seconds / timing.seconds:.2f}x" if baseline and timing else ""
                row[kernel] = self._format_micros(name, case)
                row[f"{kernel}, GB/s"] = self._format_bandwidth(name, case)
                row[f"{kernel}, speedup over dense"] = speedup
            yield row | {
                "Dense bf16 (cuBLAS on a GPU)": self._format_micros("torch", case),
                "Humming": self._format_micros("humming", case),
                "Humming, batch-invariant": self._format_micros("humming-invariant", case),
            }

    def _make_codec_rows(self) -> Iterator[Row]:
        copy = self._find_timing("codecs", self._cases.codecs[0])
        for case in self._cases.codecs:
            fraction = ""
            if copy and (timing := self._find_timing("codecs", case)):
                fraction = f"{timing.gigabytes_per_second / copy.gigabytes_per_second:.0%}"
            yield {
                "Case": case,
                "narrowcast": self._format_micros("codecs", case),
                "GB/s": self._format_bandwidth("codecs", case),
                "Of a copy": fraction,
                "PyTorch eager": self._format_micros("torch", case),
                "PyTorch compiled": self._format_micros("torch-compiled", case),
            }

    def _make_host_rows(self) -> Iterator[Row]:
        interfaces = [
            ("backend", "host", ""),
            ("C++ SDK", "cpp-sdk", ""),
            ("C++ SDK in a region", "cpp-sdk", " path=region"),
            ("Python SDK", "python-sdk", ""),
        ]
        for case in self._cases.host:
            for label, step, option in interfaces:
                cells = {x: self._format_micros(f"{step}-{x}", case + option) for x in SERVERS}
                yield {"Case": f"{case}, {label}"} | cells
