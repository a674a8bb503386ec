#!/usr/bin/env python3
"""Tests this bundle's kernels on the local GPU, then benchmarks them.

Writes a log for each step, and report.md, which is updated after every result. The environment
variable PYTHON selects the interpreter that has PyTorch and the Python SDK's dependencies. The
exit status is 0 only if no step of narrowcast failed; a failed baseline does not count.
"""

import argparse
import fnmatch
import os
import re
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path

import cases
from report import SERVERS, Report
from runner import Runner, Step

BUNDLE_DIRECTORY = Path(__file__).resolve().parent
GPU_BENCH = str(BUNDLE_DIRECTORY / "bin/gpu_bench")
PEERS = ["torch", "torch-compiled", "humming", "humming-invariant"]


def make_script_command(script: str, *arguments: str) -> list[str]:
    return [os.environ.get("PYTHON", sys.executable), str(BUNDLE_DIRECTORY / script), *arguments]


def make_test_steps(device: str) -> list[Step]:
    steps = [Step("conformance", make_script_command("service.py", device, "conformance"))]
    if device == "cpu":
        command = [str(BUNDLE_DIRECTORY / "bin/cpu_backend_test"), "--gtest_brief=1"]
        return [*steps, Step("backend-tests", command, timeout_seconds=300)]

    def make_test_command(test_filter: str) -> list[str]:
        return [str(BUNDLE_DIRECTORY / "bin/cuda_test"), f"--gtest_filter={test_filter}"]

    steps.append(Step("backend-tests", make_test_command("-Cuda*")))
    steps.append(Step("kernel-tests", make_test_command("Cuda*")))
    for tool in "memcheck", "racecheck":
        sanitizer = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "1"]
        # Some tests make a CUDA call fail deliberately.
        sanitizer += ["--report-api-errors", "no"] if tool == "memcheck" else []
        steps.append(
            Step(tool, sanitizer + make_test_command("Cuda*-*Large*"), timeout_seconds=150)
        )
    return steps


def make_timing_steps(device: str, tables: cases.CaseLists) -> list[Step]:
    """Returns the steps in execution order. The report finds each column by its step's name."""
    has_gpu = device != "cpu"
    # Without a GPU, the kernels use host memory, which still tests the scripts.
    bench = [GPU_BENCH, device, "device" if has_gpu else "host"]
    commands = {"linear": bench + tables.linear, "codecs": bench + tables.codecs}
    commands["mlp"] = bench + tables.mlp
    if has_gpu:
        commands["linear-mma-sync"] = [*bench, "--mma-sync", *tables.linear]
        commands["mlp-mma-sync"] = [*bench, "--mma-sync", *tables.mlp]
        commands["host-cuda"] = [GPU_BENCH, "cuda", "host", *tables.host]
    commands["host-cpu"] = [GPU_BENCH, "cpu", "host", *tables.host]
    for server in SERVERS if has_gpu else ["cpu"]:
        for sdk in "cpp", "python":
            commands[f"{sdk}-sdk-{server}"] = make_script_command(
                "service.py", server, sdk, *tables.host
            )
    steps = [Step(name, command, timeout_seconds=45) for name, command in commands.items()]
    for peer in PEERS if has_gpu else PEERS[:1]:
        command = make_script_command(
            "peers.py", device, peer, *tables.linear, *tables.codecs, *tables.mlp
        )
        steps.append(Step(peer, command, timeout_seconds=60, is_baseline=True))
    return steps


def select_gpu(device: str) -> None:
    """Makes GPU N of `cuda:N` the only visible one. As in the server, N counts visible GPUs."""
    if index := device.partition(":")[2]:
        if "CUDA_VISIBLE_DEVICES" in os.environ:
            index = "".join(os.environ["CUDA_VISIBLE_DEVICES"].split(",")[int(index) :][:1])
        os.environ["CUDA_VISIBLE_DEVICES"] = index


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="check", description=__doc__)
    parser.add_argument("--device", default="cuda", help="cuda (default), cuda:N or cpu")
    parser.add_argument("--out", type=Path, default=Path("results"), metavar="DIRECTORY")
    parser.add_argument("--sizes", choices=["full", "small"], help="default: small on the CPU")
    parser.add_argument("--steps", default="*", help="names or globs, such as 'linear*,torch'")
    parser.add_argument("--list", action="store_true", help="print the selected steps and exit")
    arguments = parser.parse_args()
    if not re.fullmatch(r"cpu|cuda(:\d+)?", arguments.device):
        parser.error(f"--device must be cuda, cuda:N or cpu, got {arguments.device!r}")
    return arguments


def main() -> int:
    arguments = parse_arguments()
    select_gpu(arguments.device)
    os.environ["PATH"] += ":/usr/local/cuda/bin"
    device = arguments.device.partition(":")[0]
    formats = subprocess.check_output([GPU_BENCH, "formats"], text=True).split()
    sizes = arguments.sizes or ("small" if device == "cpu" else "full")
    tables = cases.make_case_lists(formats, cases.SIZES[sizes])

    test_steps = make_test_steps(device)
    timing_steps = make_timing_steps(device, tables)
    names = [step.name for step in [*test_steps, *timing_steps]]
    selected_names = set()
    for pattern in arguments.steps.split(","):
        if not (matches := fnmatch.filter(names, pattern)):
            sys.exit(f"check: no step matches {pattern!r}; the steps are {', '.join(names)}")
        selected_names.update(matches)
    if arguments.list:
        print(*(name for name in names if name in selected_names), sep="\n")
        return 0

    def select_steps(steps: Iterable[Step]) -> list[Step]:
        return [step for step in steps if step.name in selected_names]

    arguments.out.mkdir(parents=True, exist_ok=True)
    report = Report(arguments.out / "report.md", tables)
    with Runner(arguments.out, report) as runner:
        # These baselines fill their compilers' disk caches while the tests run.
        compilations = runner.start_steps(
            Step(f"{step.name}-warmup", step.command, timeout_seconds=90, is_baseline=True)
            for step in select_steps(timing_steps)
            if step.name in PEERS[1:]
        )
        runner.wait_for([*runner.start_steps(select_steps(test_steps)), *compilations])
        for step in select_steps(timing_steps):
            runner.wait_for(runner.start_steps([step]))
    print(report.format_markdown())
    return int(runner.has_failure)


if __name__ == "__main__":
    sys.exit(main())
