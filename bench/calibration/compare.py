"""Compares the accuracy and CPU time of `narrowcast-torch quantize` with llm-compressor's GPTQ.

Every case runs on one thread. A case that is already in the output directory is not run again.
"""

import argparse
import json
import os
import resource
import subprocess
import sys
from pathlib import Path

from narrowcast.calibration._checkpoint import resolve_directory

COMMAND = [sys.executable, "-m", "narrowcast.calibration"]
OURS = [*COMMAND, "quantize", "--device=cpu", "--force"]
PEER = [sys.executable, str(Path(__file__).with_name("llm_compressor_job.py"))]
MIN_MAX = "--observer=memoryless_minmax"
CASES = {
    "nvfp4": [*OURS, "--format=nvfp4"],
    "nvfp4-gradients": [*OURS, "--format=nvfp4", "--gradients"],
    "nvfp4-bits": [*OURS, "--format=nvfp4", "--bits=4.85"],
    "nvfp4-peer": [*PEER, "--scheme=NVFP4A16"],
    "nvfp4-peer-minmax": [*PEER, "--scheme=NVFP4A16", MIN_MAX],
    "mxfp4": [*OURS, "--format=fp4_planar"],
    "mxfp4-gradients": [*OURS, "--format=fp4_planar", "--gradients"],
    "mxfp4-peer": [*PEER, "--scheme=MXFP4A16"],
    "mxfp4-peer-minmax": [*PEER, "--scheme=MXFP4A16", MIN_MAX],
}
ONE_THREAD = dict.fromkeys(["OMP_NUM_THREADS", "MKL_NUM_THREADS", "NARROWCAST_THREADS"], "1")


def measure_cpu_seconds(command: list[str]) -> float:
    """Includes the command's child processes, such as the embedded server."""
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    subprocess.run(command, check=True, stdout=sys.stderr, env=os.environ | ONE_THREAD)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def main() -> None:
    parser = argparse.ArgumentParser(prog="./run bench --calibration", description=__doc__)
    parser.add_argument("model", help="a model directory or a hub id")
    parser.add_argument("output", type=Path, help="a directory for this model's checkpoints")
    parser.add_argument("--text", action="append", required=True, help="calibration text")
    parser.add_argument("--test", action="append", required=True, help="held-out text")
    parser.add_argument("--tokens", type=int, default=8192, help="calibration tokens in total")
    parser.add_argument("--test-tokens", type=int, default=4096, help="tokens per held-out text")
    parser.add_argument("--only", nargs="+", choices=CASES, default=list(CASES))
    arguments = parser.parse_args()

    model = str(resolve_directory(arguments.model))
    flags = [f"--tokens={arguments.tokens}", *(f"--text={path}" for path in arguments.text)]
    arguments.output.mkdir(parents=True, exist_ok=True)
    for case in arguments.only:
        command = [*CASES[case], model, str(arguments.output / case), *flags]
        path = arguments.output / f"{case}.json"
        if not path.exists() or json.loads(path.read_text())["command"] != command:
            seconds = measure_cpu_seconds(command)
            path.write_text(json.dumps({"command": command, "seconds": seconds}))
        print(f"{case}: {json.loads(path.read_text())['seconds']:.0f} CPU seconds", flush=True)
    candidates = [str(arguments.output / case) for case in arguments.only]
    flags = [f"--tokens={arguments.test_tokens}", *(f"--text={path}" for path in arguments.test)]
    subprocess.run([*COMMAND, "evaluate", model, *candidates, *flags], check=True)


if __name__ == "__main__":
    main()
