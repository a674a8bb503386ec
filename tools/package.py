"""Packages a built tree: the executable, the CMake package and the two wheels.

Usage: package.py BUILD_DIRECTORY OUTPUT_DIRECTORY
"""

import platform
import re
import shutil
import sys
import tempfile
from pathlib import Path

from bundle import create_bundle, load_package_records, print_artifact, run_command, write_archive

ROOT = Path(__file__).resolve().parent.parent
# Packages that a consumer needs to link the static libraries, in addition to the compiler.
PINNED_PACKAGES = ["libabseil", "libgrpc", "libprotobuf", "libhwy"]
UNPINNED_PACKAGES = ["cmake", "ninja", "openssl", "zlib"]
WHEEL_COMMAND = [sys.executable, "-m", "wheel"]


def install_libraries(build_directory: Path, prefix: Path) -> None:
    flags = "--component", "libraries", "--prefix", prefix
    run_command("cmake", "--install", build_directory, *flags)
    records = load_package_records()
    specs = [f"gxx ={records['gxx']['version'].split('.')[0]}", *UNPINNED_PACKAGES]
    specs += [f"{name} ={records[name]['version']}" for name in PINNED_PACKAGES]
    if "cuda-version" in records:
        specs += [f"cuda-version ={records['cuda-version']['version']}"]
        specs += ["cuda-cudart-static"]
    (prefix / "environment.yml").write_text(
        "# The versions that these libraries were built with.\n"
        "channels: [conda-forge, nodefaults]\ndependencies:\n"
        + "".join(f"  - {spec}\n" for spec in specs)
    )


def build_pure_wheel(temp_directory: Path) -> Path:
    # pip writes build outputs into the source tree and would package stale ones, so build a copy.
    ignore = shutil.ignore_patterns("build", "*.egg-info", "__pycache__")
    source = shutil.copytree(ROOT / "client/python", temp_directory / "python", ignore=ignore)
    flags = ["--no-index", "--no-deps", "--no-build-isolation", f"--wheel-dir={temp_directory}"]
    run_command(sys.executable, "-m", "pip", "wheel", *flags, source)
    (wheel,) = temp_directory.glob("*-any.whl")
    return wheel


def get_platform_tag(bundle: Path) -> str:
    """Returns the manylinux tag of the newest glibc version that any bundled file requires."""
    files = [*bundle.glob("bin/*"), *bundle.glob("lib/*")]
    version_info = run_command("readelf", "--version-info", *files)
    minor_versions = re.findall(r"Name: GLIBC_2\.(\d+)", version_info)
    return f"manylinux_2_{max(map(int, minor_versions))}_{platform.machine()}"


def build_platform_wheel(pure_wheel: Path, bundle: Path, temp_directory: Path) -> Path:
    """Adds the bundle to the pure wheel, at the path that narrowcast/_program.py expects."""
    run_command(*WHEEL_COMMAND, "unpack", "--dest", temp_directory / "unpacked", pure_wheel)
    (metadata,) = temp_directory.glob("unpacked/*/*.dist-info")
    shutil.copytree(bundle, metadata.parent / "narrowcast/_native")
    with (metadata / "entry_points.txt").open("a") as entry_points:
        entry_points.write("narrowcast = narrowcast._program:main\n")
    tag = get_platform_tag(bundle)
    text = (metadata / "WHEEL").read_text().replace("Purelib: true", "Purelib: false")
    (metadata / "WHEEL").write_text(text.replace("py3-none-any", f"py3-none-{tag}"))
    run_command(*WHEEL_COMMAND, "pack", "--dest-dir", temp_directory, metadata.parent)
    (wheel,) = temp_directory.glob(f"*-{tag}.whl")
    return wheel


def main() -> None:
    build_directory, output_directory = map(Path, sys.argv[1:])
    executable = build_directory / "bin/narrowcast"
    release = f"{run_command(executable, '--version').split()[-1]}-linux-{platform.machine()}"
    with tempfile.TemporaryDirectory() as temp_path:
        temp_directory = Path(temp_path)
        bundle = temp_directory / f"narrowcast-{release}"
        create_bundle([executable], bundle)
        shutil.copytree(ROOT / "proto/narrowcast", bundle / "proto/narrowcast")
        print_artifact(write_archive(bundle, output_directory))

        libraries = temp_directory / f"libnarrowcast-{release}"
        install_libraries(build_directory, libraries)
        print_artifact(write_archive(libraries, output_directory))

        pure_wheel = build_pure_wheel(temp_directory)
        for wheel in pure_wheel, build_platform_wheel(pure_wheel, bundle, temp_directory):
            print_artifact(Path(shutil.copy(wheel, output_directory)))


if __name__ == "__main__":
    main()
