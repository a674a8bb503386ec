"""Tests the executable's tarball outside the checkout, with an empty environment."""

import re
import subprocess
from pathlib import Path

import pytest


def run_command(*command):
    return subprocess.check_output(command, env={}, cwd="/", text=True, timeout=300)


def test_loads_only_bundled_libraries_and_glibc(program):
    loaded = re.findall(r"=> (.+) \(0x", run_command("/usr/bin/ldd", program))
    paths = [Path(path).resolve() for path in loaded]
    bundled = {path for path in paths if path.is_relative_to(program.parents[1])}
    assert bundled == set((program.parents[1] / "lib").iterdir())
    system_libraries = {path.name.split(".")[0] for path in paths if path not in bundled}
    assert system_libraries <= {"libc", "libdl", "libm", "libpthread", "libresolv", "librt"}


def test_runs_demo_through_symlink(program, tmp_path):
    (tmp_path / "narrowcast").symlink_to(program)
    assert "agrees" in run_command(tmp_path / "narrowcast", "demo")


@pytest.mark.slow
def test_passes_conformance(program):
    assert re.search(r"\b(\d{3}) of \1 cases passed", run_command(program, "conformance"))


def test_includes_schema(program):
    schema = program.parents[1] / "proto/narrowcast/v1/narrowcast.proto"
    assert "rpc Mlp(" in schema.read_text()


def test_includes_licenses_of_bundled_packages(program):
    directory = program.parents[1] / "licenses"
    names = {line.split()[0] for line in (directory / "README").read_text().splitlines()}
    assert names >= {
        "cli11",
        "eigen",
        "libabseil",
        "libgrpc",
        "libhwy",
        "libstdcxx",
        "openssl",
        "spdlog",
    }
    for name in names:
        assert sum(file.stat().st_size for file in (directory / name).iterdir()) > 500, name
