"""Default outputs in transformers, for each model type that the table of architectures verifies."""

import shutil

import pytest
from conversions import (
    RefusedError,
    convert,
    corrupt_scale,
    count_dense_layer_elements,
    list_verified_types,
)
from transformers_loader import check_checkpoint

FORMAT_NAMES = ["nvfp4", "fp4_planar", "block_fp8_f32"]
# Each of these needs a different entry of the table.
QUICK_CASES = [
    ("falcon", "block_fp8_f32"),
    ("lfm2_moe", "block_fp8_f32"),
    ("llama4_text", "nvfp4"),
    ("nomic_bert", "nvfp4"),
    ("phimoe", "nvfp4"),
    ("qianfan_ocr", "nvfp4"),
    ("t5", "block_fp8_f32"),
    ("t5", "fp4_planar"),
]
# Most of their weights would stay dense, or transformers cannot convert their tensors.
ALWAYS_REFUSED_TYPES = """
    aria aria_text dbrx dinov2 gemma4 gemma4_text gpt-sw3 gpt2 granitemoe granitemoe_swa
    granitemoehybrid granitemoeshared hy_v4 jetmoe minimax_m3_vl_text mistral4 openai-gpt
    qianfan_ocr qwen3_vl_moe
"""
REFUSED_TYPES = {
    "nvfp4": "bailing_hybrid gpt_oss gte hrm_text minimax_m3_vl molmo2_text molmo3_text "
    "olmo_hybrid ovis2_5",
    "fp4_planar": "bailing_hybrid mobilevit olmo_hybrid ovis2_5",
    "block_fp8_f32": "gpt_oss",
}


def list_cases():
    for model_type in list_verified_types("transformers"):
        for format_name in FORMAT_NAMES:
            marks = [] if (model_type, format_name) in QUICK_CASES else [pytest.mark.slow]
            yield pytest.param(model_type, format_name, marks=marks)


@pytest.mark.parametrize("model_type, format_name", list(list_cases()))
def test_default_output_loads_or_is_refused(get_source, tmp_path, model_type, format_name):
    source, output = get_source(model_type), tmp_path / "out"
    if model_type in f"{ALWAYS_REFUSED_TYPES} {REFUSED_TYPES[format_name]}".split():
        with pytest.raises(RefusedError, match="; pass --|was skipped"):
            convert("quantize", source, output, f"--format={format_name}")
        return
    support = convert("quantize", source, output, f"--format={format_name}")["loaders"]
    assert (support["transformers"]["outcome"], support["transformers"]["verified"]) == (
        "loads",
        True,
    )
    check_checkpoint(model_type, source, output)
    assert count_dense_layer_elements(output) <= count_dense_layer_elements(source) / 2
    shutil.rmtree(tmp_path)


@pytest.mark.parametrize("corruption", ["alter", "rename"])
@pytest.mark.parametrize("format_name", ["nvfp4", "block_fp8_f32"])
def test_check_detects_corrupt_scale(get_source, tmp_path, format_name, corruption):
    source, output, reference = get_source("llama"), tmp_path / "out", tmp_path / "dense"
    convert("quantize", source, output, f"--format={format_name}")
    convert("dequantize", output, reference)
    corrupt_scale(output, corruption)
    with pytest.raises(AssertionError, match="v_proj"):
        check_checkpoint("llama", source, output, reference)


def test_check_detects_scales_dropped_on_gpu_branch(get_source, tmp_path):
    source, output = get_source("t5"), tmp_path / "out"
    convert("quantize", source, output, "--format=block_fp8_f32", "--allow-unportable")
    with pytest.raises(AssertionError, match="GPU branch"):
        check_checkpoint("t5", source, output)


@pytest.mark.parametrize(
    "model_type, flags",
    [
        ("llama", ["--format=nvfp4", "--override=down_proj=fp8"]),
        ("llama", ["--format=block_fp8_f32", "--block=1xall"]),
        ("qwen3_moe", ["--format=nvfp4", "--override=self_attn=fp8"]),
    ],
)
def test_config_groups_load(get_source, tmp_path, model_type, flags):
    convert("quantize", get_source(model_type), tmp_path / "out", *flags)
    check_checkpoint(model_type, get_source(model_type), tmp_path / "out")
