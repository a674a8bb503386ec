"""Bundles executables with their shared libraries, so that they need only a recent enough glibc.

Usage: bundle.py ARCHIVE.tar.gz PROGRAM... [--file SOURCE NAME]...

SOURCE is a file or a directory.
"""

import argparse
import json
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import Any

ENVIRONMENT_PREFIX = Path(sys.prefix).resolve()
GLIBC_PATTERN = re.compile(r"ld-linux|lib(c|dl|m|pthread|resolv|rt)\.so")
# Packages whose headers or static libraries are compiled into the executables.
STATIC_PACKAGES = ["cli11", "cuda-cudart-static", "eigen", "indicators", "nlohmann_json"]


def run_command(*command: str | Path) -> str:
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


@cache
def load_package_records() -> dict[str, Any]:
    """Returns the conda metadata of each installed package, by package name."""
    paths = [
        *ENVIRONMENT_PREFIX.glob("cuda/conda-meta/cuda-*.json"),
        *ENVIRONMENT_PREFIX.glob("conda-meta/*.json"),
    ]
    records = (json.loads(path.read_text()) for path in paths)
    return {record["name"]: record for record in records}


def find_shared_libraries(program: Path) -> dict[str, Path]:
    """Maps the soname of each shared library that `program` loads, except glibc, to its path."""
    libraries = {}
    ldd_output = run_command("ldd", program)
    for name, location in re.findall(r"(\S+) => (.+?)(?: \(0x\w+\))?$", ldd_output, re.M):
        if not GLIBC_PATTERN.match(name):
            libraries[name] = Path(location).resolve()
            if not libraries[name].is_relative_to(ENVIRONMENT_PREFIX):
                sys.exit(f"{program} needs {name} ({location}); add its package to environment.yml")
    return libraries


def copy_licenses(libraries: Iterable[Path], directory: Path) -> None:
    files = {str(library.relative_to(ENVIRONMENT_PREFIX)) for library in libraries}
    index = []
    for name, record in sorted(load_package_records().items()):
        if name not in STATIC_PACKAGES and files.isdisjoint(record["files"]):
            continue
        license_paths = [path for path in record["files"] if path.startswith("share/licenses/")]
        sources = [ENVIRONMENT_PREFIX / path for path in license_paths]
        sources = sources or [*Path(record["extracted_package_dir"]).glob("info/licenses/**/*")]
        if not sources:
            sys.exit(f"The package cache has no license file for {name}; remove .env and retry")
        (directory / name).mkdir(parents=True)
        for source in filter(Path.is_file, sources):
            with (directory / name / source.name).open("ab") as file:  # File names may repeat.
                file.write(source.read_bytes())
        index.append(f"{name} {record['version']}: {record['license']}\n")
    (directory / "README").write_text("".join(index))


def create_bundle(programs: list[Path], directory: Path) -> None:
    """Creates `directory` with the subdirectories bin/, lib/ and licenses/."""
    (directory / "bin").mkdir(parents=True)
    (directory / "lib").mkdir()
    libraries: dict[str, Path] = {}
    for program in programs:
        libraries |= find_shared_libraries(program)
        bundled_program = shutil.copy(program, directory / "bin")
        # Unlike RUNPATH, RPATH overrides LD_LIBRARY_PATH and applies to transitive dependencies.
        run_command("patchelf", "--force-rpath", "--set-rpath", "$ORIGIN/../lib", bundled_program)
    for name, library in libraries.items():
        run_command("strip", "--strip-debug", "-o", directory / "lib" / name, library)
    copy_licenses(libraries.values(), directory / "licenses")


def write_archive(directory: Path, output_directory: Path) -> Path:
    """Archives `directory` as NAME.tar.gz in `output_directory`, and returns the archive's path."""

    def normalize_metadata(entry: tarfile.TarInfo) -> tarfile.TarInfo:
        mode = 0o755 if entry.mode & 0o100 else 0o644
        return entry.replace(uid=0, gid=0, uname="", gname="", mode=mode, deep=False)

    output_directory.mkdir(parents=True, exist_ok=True)
    path = output_directory / f"{directory.name}.tar.gz"
    with tarfile.open(path, "w:gz", compresslevel=6) as tar:
        tar.add(directory, directory.name, filter=normalize_metadata)
    return path


def print_artifact(path: Path) -> None:
    print(f"{path}  {path.stat().st_size / 1e6:.2f} MB")


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("archive", type=Path)
    parser.add_argument("programs", type=Path, nargs="+")
    parser.add_argument("--file", nargs=2, action="append", default=[])
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temp_directory:
        directory = Path(temp_directory, arguments.archive.name.removesuffix(".tar.gz"))
        create_bundle(arguments.programs, directory)
        for source, name in arguments.file:
            if Path(source).is_dir():
                caches = shutil.ignore_patterns("__pycache__")
                shutil.copytree(source, directory / name, ignore=caches)
            else:
                shutil.copy(source, directory / name)
        print_artifact(write_archive(directory, arguments.archive.parent))


if __name__ == "__main__":
    main()
