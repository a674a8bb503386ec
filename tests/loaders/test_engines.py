"""Converted checkpoints in the real loader of the engine that this environment has."""

import json
import os
import runpy
import shutil
import subprocess
from pathlib import Path

import pytest
import torch
from conversions import (
    SHARD_NAME,
    RefusedError,
    convert,
    corrupt_scale,
    count_dense_layer_elements,
    read_quantization_config,
)
from engine_check import ENGINE_NAME, check_checkpoint, import_engine
from engine_models import SIZES_BY_TYPE, save_engine_model
from safetensors.torch import load_file, save_file

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
# SGLang runs MXFP8 only from 10.0, and vLLM has the most kernels without FlashInfer on 9.0.
CAPABILITY = {"vllm": 90, "sglang": 100}[ENGINE_NAME]
FORMAT_FLAGS = {
    "nvfp4": ["--format=nvfp4"],
    "fp4_planar": ["--format=fp4_planar"],
    "block_fp8": ["--format=block_fp8"],
    "block_fp8_f32": ["--format=block_fp8_f32"],
    "per_row_fp8": ["--format=block_fp8_f32", "--block=1xall"],
    "mxfp8": ["--format=mxfp8"],
    "mixed": ["--format=nvfp4", "--override=self_attn=fp8"],
}
MOE_TYPES = ["qwen3_moe", "mixtral", "deepseek_v3", "llama4", "qwen3_vl_moe"]
REFUSED_CASES = {("gpt_oss", name) for name in FORMAT_FLAGS if name != "fp4_planar"}
if ENGINE_NAME == "sglang":
    REFUSED_CASES |= {(model_type, "fp4_planar") for model_type in MOE_TYPES} | {("llama", "mxfp8")}


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    return {name: save_engine_model(name, tmp_path_factory.mktemp(name)) for name in SIZES_BY_TYPE}


@pytest.fixture(scope="module")
def engine(sources):
    """An engine replaces config classes of transformers, so `sources` are saved first."""
    return import_engine(CAPABILITY)


@pytest.fixture
def output(tmp_path):
    yield tmp_path / "out"
    shutil.rmtree(tmp_path)


def dequantize(directory):
    convert("dequantize", directory, directory.with_name("dense"))
    return directory.with_name("dense")


@pytest.mark.parametrize("format_name", FORMAT_FLAGS)
@pytest.mark.parametrize("model_type", SIZES_BY_TYPE)
def test_targeted_output_loads_whole(engine, sources, output, model_type, format_name):
    source = sources[model_type]
    arguments = "quantize", source, output, *FORMAT_FLAGS[format_name], f"--target={ENGINE_NAME}"
    if (model_type, format_name) in REFUSED_CASES:
        with pytest.raises(RefusedError, match="pass --format"):
            convert(*arguments)
        return
    support = convert(*arguments)["loaders"][ENGINE_NAME]
    assert (support["outcome"], support["verified"]) == ("loads", True)
    assert check_checkpoint(engine, output, dequantize(output), source) == []
    assert count_dense_layer_elements(output, ".experts.") == 0


@pytest.mark.parametrize("format_name", FORMAT_FLAGS)
@pytest.mark.parametrize("model_type", SIZES_BY_TYPE)
def test_default_output_loads_or_fails_as_reported(
    engine, sources, output, model_type, format_name
):
    try:
        report = convert("quantize", sources[model_type], output, *FORMAT_FLAGS[format_name])
    except RefusedError as error:
        assert model_type in ("gpt_oss", "qwen3_vl_moe"), error  # For their stacked experts.
        return
    errors = check_checkpoint(engine, output, dequantize(output), sources[model_type])
    outcome = "loads" if not errors else "fails" if errors[0].startswith("raised") else "misreads"
    assert report["loaders"][ENGINE_NAME]["outcome"] == outcome != "misreads", errors


@pytest.mark.parametrize("model_type", ["llama", "qwen3_moe"])
def test_nvfp4_with_input_scales_loads_whole(engine, sources, output, model_type):
    flags = "--format=nvfp4", f"--target={ENGINE_NAME}"
    weight_only, precomputed = output.with_name("weight-only"), output.with_name("precomputed")
    report = convert("quantize", sources[model_type], weight_only, *flags)
    stored, planes = load_file(weight_only / SHARD_NAME), {}
    for name in (row["name"] for row in report["converted"]):
        planes[f"{name}.codes"] = stored[f"{name}_packed"].clone()
        planes[f"{name}.scales"] = stored[f"{name}_scale"].clone()
        planes[f"{name}.global_scale"] = 1 / stored[f"{name}_global_scale"]
        planes[f"{name}.input_global_scale"] = torch.tensor([336.0])
    precomputed.mkdir()
    save_file(planes, precomputed / SHARD_NAME)
    flags += "--activations", f"--precomputed={precomputed}"
    convert("quantize", sources[model_type], output, *flags)
    assert "input_activations" in read_quantization_config(output)["config_groups"]["group_0"]
    assert check_checkpoint(engine, output, dequantize(output), sources[model_type]) == []


@pytest.mark.parametrize("model_type", ["llama", "qwen3_moe"])
def test_calibrated_mixed_output_with_input_scales_loads_whole(engine, sources, output, model_type):
    source = shutil.copytree(sources[model_type], output.with_name("source"))
    tokenizer = runpy.run_path(ROOT / "tests/calibration/tiny_models.py")["make_tokenizer"]()
    tokenizer.backend_tokenizer.post_processor = None  # Its start token is outside the vocabulary.
    tokenizer.save_pretrained(source)
    (text := output.with_name("text.txt")).write_text(" ".join(map(str, range(1000))))
    # An engine's environment lacks the SDK's dependencies.
    command = [ROOT / ".env/peers/bin/python", "-m", "narrowcast.calibration", "quantize"]
    command += [source, output, "--format=nvfp4", f"--target={ENGINE_NAME}", "--json"]
    command += ["--activations", "--bits=6", "--gradients", "--text", text, "--tokens=1024"]
    environment = os.environ | {"PYTHONPATH": str(ROOT / "client/python/src")}
    report = json.loads(subprocess.check_output(command, env=environment))
    assert {row["format"] for row in report["converted"]} == {"nvfp4", "block_fp8_f32"}
    assert any(name.endswith(".input_global_scale") for name in load_file(output / SHARD_NAME))
    assert check_checkpoint(engine, output, dequantize(output), source) == []


@pytest.mark.parametrize("corruption", ["alter", "rename", "delete"])
@pytest.mark.parametrize(
    "model_type, format_name",
    [("llama", "nvfp4"), ("mixtral", "block_fp8_f32"), ("gpt_oss", "fp4_planar")],
)
def test_check_detects_corrupt_scale(engine, sources, output, model_type, format_name, corruption):
    flags = *FORMAT_FLAGS[format_name], f"--target={ENGINE_NAME}"
    convert("quantize", sources[model_type], output, *flags)
    reference = dequantize(output)
    corrupt_scale(output, corruption)
    errors = check_checkpoint(engine, output, reference)
    assert errors
    assert corruption != "alter" or [error.split(":")[0] for error in errors] == ["different"]
