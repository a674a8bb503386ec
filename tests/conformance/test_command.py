"""End-to-end tests of `narrowcast conformance`."""

import json
import re
import shlex
import shutil
import subprocess
import tarfile
from pathlib import Path
from xml.etree import ElementTree

import ml_dtypes
import numpy as np
import pytest


def run_conformance(*flags):
    return subprocess.run(["narrowcast", "conformance", *flags], capture_output=True, text=True)


def list_cpu_levels():
    """Parses the supported levels from the error message for an unknown level."""
    error = run_conformance("--cpu-level", "none").stderr
    return re.search(r"\((.*)\)", error)[1].split(", ")


def map_tensors(path):
    """Returns a writable, memory-mapped byte array for each tensor of a safetensors file."""
    file = np.memmap(path, np.uint8)
    start = 8 + int(file[:8].view("<u8")[0])
    header = json.loads(file[8:start].tobytes())
    header.pop("__metadata__", None)
    return {name: file[start:][slice(*entry["data_offsets"])] for name, entry in header.items()}


def export_cases(directory, *filters):
    """Exports the cases and copies each case's expected outputs to its outputs file."""
    result = run_conformance(
        "--export", directory, "--seed", "7", *(f"--filter={f}" for f in filters)
    )
    assert result.returncode == 0, result.stderr
    return copy_expected_outputs(directory)


def copy_expected_outputs(directory):
    cases = json.loads((directory / "manifest.json").read_text())["cases"]
    for case in cases:
        shutil.copy(directory / case["expected"], directory / case["outputs"])
    return cases


def check_outputs(directory, *flags):
    result = run_conformance("--check", directory, "--json", *flags)
    report = json.loads(result.stdout)
    assert result.returncode == (report["failed"] > 0)
    return report


@pytest.mark.parametrize("seed, level", list(enumerate(list_cpu_levels())))
def test_server_passes_at_each_cpu_level(start_server, seed, level):
    server = start_server("--cpu-level", level)
    result = run_conformance("--server", server.address, "--seed", str(seed), "--json")
    report = json.loads(result.stdout)
    assert [case for case in report["cases"] if not case["passed"]] == []
    assert result.returncode == 0
    assert level in report["subject"].lower()
    assert [case["name"] for case in report["cases"]] == run_conformance("--list").stdout.split()


def test_filter_matches_from_name_component():
    names = run_conformance(
        "--list", "--filter", "quantize/*/random", "--filter", "cast/f64"
    ).stdout
    assert {name.split("/")[0] for name in names.split()} == {"quantize", "cast"}
    assert len(names.split()) == 8


@pytest.mark.parametrize(
    "flags, exit_code, message",
    [
        (["--filter", "nothing"], 2, "no case matches"),
        (["--export", "a", "--check", "b"], 2, "only one of"),
        (["--call", "multiply"], 2, "quantize, dequantize, cast, linear, mlp"),
        (["--call", "mlp", "--filter", "cast"], 2, "exclude every call"),
        (["--check", "absent"], 1, "--export"),
        (["--server", "unix:absent"], 1, "no server responds"),
        (["--filter", "cast/bitcast", "--junit", "absent/report.xml"], 1, "cannot write"),
    ],
)
def test_invalid_usage_reports_error(tmp_path, monkeypatch, flags, exit_code, message):
    monkeypatch.chdir(tmp_path)
    result = run_conformance(*flags)
    assert (result.returncode, message in result.stderr) == (exit_code, True), result.stderr


def test_check_accepts_expected_outputs_for_each_call_type(tmp_path):
    cases = export_cases(
        tmp_path, "known", "nvfp4/given", "hif8/scales_only", "nvfp4/experts", "empty"
    )
    call_types = {call["call"] for case in cases for call in case["calls"]}
    assert call_types == {"quantize", "dequantize", "cast", "linear", "mlp"}
    report = check_outputs(tmp_path)
    assert (report["passed"], report["seed"]) == (len(cases), 7)


def test_quantizer_without_search_passes_under_call_and_rule(tmp_path):
    cases = export_cases(tmp_path, "quantize/nvfp4")
    for case in cases:
        outputs = map_tensors(tmp_path / case["outputs"])
        for call in case["calls"]:
            if call["call"] != "quantize" or call["rule"] != "nearest":
                for name in call["outputs"].values():
                    outputs[name][:] = 0xFF
    assert check_outputs(tmp_path)["failed"] > 0
    assert check_outputs(tmp_path, "--rule", "nearest")["failed"] > 0
    report = check_outputs(tmp_path, "--call", "quantize", "--rule", "nearest")
    assert (report["passed"], report["failed"]) == (len(cases), 0)
    assert check_outputs(tmp_path, "--call", "quantize", "--rule", "search")["failed"] > 0


def test_check_judges_calibrated_outputs_by_weighted_error(tmp_path):
    (case,) = export_cases(tmp_path, "calibrated/nvfp4/hessian")
    assert {call["rule"] for call in case["calls"]} == {"calibrated"}
    assert "hessian" in case["calls"][0]["inputs"]
    scales = map_tensors(tmp_path / case["outputs"])["0.scales"]
    scales[0] -= 1
    assert check_outputs(tmp_path)["passed"] == 1
    scales -= 1
    assert "weighted error" in run_conformance("--check", tmp_path).stdout


def test_export_records_its_call_filter(tmp_path):
    flags = "--filter", "nvfp4/experts", "--filter", "nvfp4/range_ends"
    result = run_conformance("--export", tmp_path, "--call=mlp", "--call=dequantize", *flags)
    assert "Exported 2 cases" in result.stdout
    cases = copy_expected_outputs(tmp_path)
    assert {call["call"] for case in cases for call in case["calls"]} == {"dequantize", "mlp"}
    report = check_outputs(tmp_path)
    assert (report["passed"], report["failed"]) == (2, 0)


def test_check_accepts_version_1_export_with_wrapping_integer_casts(tmp_path):
    with tarfile.open(Path(__file__).parent / "version_1/integer_casts.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    cases = copy_expected_outputs(tmp_path)
    assert check_outputs(tmp_path)["passed"] == len(cases) == 4

    (case,) = (case for case in cases if case["name"] == "cast/i8/to_every_dtype")
    call = next(call for call in case["calls"] if call["dtype"] == "u8")
    map_tensors(tmp_path / case["outputs"])[call["outputs"]["output"]][128:] = 0  # Saturates.
    assert check_outputs(tmp_path)["wrong"]["values"] == 128


def test_check_accepts_numpy_kernel_driven_by_manifest(tmp_path):
    (case,) = export_cases(tmp_path, "dequantize/block_fp8/random")
    inputs, outputs = (map_tensors(tmp_path / case[key]) for key in ("inputs", "outputs"))
    for output in outputs.values():
        output[:] = 0
    assert check_outputs(tmp_path)["wrong"]["values"] > 0
    for call in case["calls"]:
        (rows, cols), (block_rows, block_cols) = call["shape"], call["block"]
        codes = inputs[call["inputs"]["data"]].view(ml_dtypes.float8_e4m3fn).reshape(rows, cols)
        scales = inputs[call["inputs"]["scales"]].view(ml_dtypes.float8_e8m0fnu)
        scales = scales.reshape(-(-rows // block_rows), -1).astype(np.float32)
        values = codes.astype(np.float32)
        values *= scales.repeat(block_rows, 0).repeat(block_cols, 1)[:rows, :cols]
        dtype = {"f32": np.float32, "f16": np.float16, "bf16": ml_dtypes.bfloat16}[call["dtype"]]
        max_value = np.float32(ml_dtypes.finfo(dtype).max)
        values = values.clip(-max_value, max_value).astype(dtype)
        outputs[call["outputs"]["output"]][:] = values.reshape(-1).view(np.uint8)
    assert check_outputs(tmp_path)["failed"] == 0


def test_check_counts_mismatches_by_category(tmp_path):
    (case,) = export_cases(tmp_path, "quantize/mxfp8/random")
    outputs = map_tensors(tmp_path / case["outputs"])
    codes, scales = outputs["0.data"], outputs["0.scales"]
    scales[:2] += 1
    codes[:64] = 0x11  # Codes in blocks with a mismatched scale are not counted.
    other_codes = codes[64:]
    other_codes[np.flatnonzero(other_codes == 0x80)[:5]] = 0
    other_codes[np.flatnonzero((other_codes > 8) & (other_codes < 0x70))[:3]] += 1
    mismatches = check_outputs(tmp_path)["wrong"]
    assert mismatches == {"scales": 2, "codes": 3, "zero_signs": 5, "values": 0}


def test_failure_reports_values_and_repro_command(tmp_path):
    directory = tmp_path / 'it\'s <a> & "b"'
    failing, _ = export_cases(directory, "known/fp4_planar/ties", "known/cast/overflow")
    map_tensors(directory / failing["outputs"])["0.data"][0] = 0x17
    result = run_conformance("--check", directory, "--junit", tmp_path / "report.xml")
    assert result.returncode == 1
    assert "code 1 is 0x01 (0.5), expected 0x00 (0) for the input 0x3E800000" in result.stdout
    assert "1 of 2 cases passed" in result.stdout

    repro_command = re.search(r"repeat: (.*)", result.stdout)[1]
    assert "0 of 1 cases passed" in run_conformance(*shlex.split(repro_command)[2:]).stdout
    (suite,) = ElementTree.parse(tmp_path / "report.xml").getroot()
    assert (suite.get("tests"), suite.get("failures")) == ("2", "1")
    assert suite.find("testcase/failure").text == repro_command


def test_check_fails_on_missing_outputs_and_changed_inputs(tmp_path):
    missing, changed, incomplete = export_cases(tmp_path, "known/*/scale_byte_zero")
    (tmp_path / missing["outputs"]).unlink()
    map_tensors(tmp_path / changed["inputs"])["0.scales"][0] = 1
    shutil.copy(tmp_path / incomplete["inputs"], tmp_path / incomplete["outputs"])
    failures = [case["failure"] for case in check_outputs(tmp_path)["cases"]]
    assert missing["outputs"] in failures[0]
    assert "export again" in failures[1]
    assert "0.output of 128 bytes" in failures[2]


def test_export_rejects_nonempty_directory(tmp_path):
    (tmp_path / "existing.txt").write_text("kept")
    assert "not empty" in run_conformance("--export", tmp_path).stderr
    assert [path.name for path in tmp_path.iterdir()] == ["existing.txt"]


@pytest.mark.parametrize(
    "manifest", ["", "[]", '{"format_version": 3}', '{"format_version": 1, "seed": 0, "cases": []}']
)
def test_check_rejects_invalid_manifest(tmp_path, manifest):
    (tmp_path / "manifest.json").write_text(manifest)
    result = run_conformance("--check", tmp_path)
    assert (result.returncode, result.stdout) == (1, "")
    assert re.search("manifest|no case", result.stderr)
