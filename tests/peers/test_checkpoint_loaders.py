"""Checkpoint compatibility with transformers and compressed-tensors, on tiny random models."""

import json
import subprocess

import pytest
import torch
import transformers as tf
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.quantization import (
    QuantizationConfig,
    apply_quantization_config,
    preset_name_to_scheme,
)
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from safetensors.torch import load_file, save_file
from transformers.integrations.finegrained_fp8 import Fp8Quantize
from transformers.quantizers import AutoHfQuantizer

TEXT_CONFIG = {
    "vocab_size": 96,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 1,
}
TEXT_CONFIG |= {"num_attention_heads": 4, "num_key_value_heads": 4, "head_dim": 32}
EXPERTS = {"num_local_experts": 2, "num_experts_per_tok": 1}
QWEN_EXPERTS = {"num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 128}
VISION_CONFIG = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 1}
VISION_CONFIG |= {"num_attention_heads": 2, "image_size": 8, "patch_size": 4}
MODELS = {
    "llama": lambda: tf.LlamaForCausalLM(tf.LlamaConfig(**TEXT_CONFIG)),
    "llama, 192 wide and tied": lambda: tf.LlamaForCausalLM(
        tf.LlamaConfig(**TEXT_CONFIG | {"hidden_size": 192}, tie_word_embeddings=True)
    ),
    "qwen3_moe": lambda: tf.Qwen3MoeForCausalLM(tf.Qwen3MoeConfig(**TEXT_CONFIG, **QWEN_EXPERTS)),
    "qwen3_moe, stacked": lambda: MODELS["qwen3_moe"](),
    "mixtral": lambda: tf.MixtralForCausalLM(tf.MixtralConfig(**TEXT_CONFIG, **EXPERTS)),
    "gpt_oss": lambda: tf.GptOssForCausalLM(tf.GptOssConfig(**TEXT_CONFIG, **EXPERTS)),
    "llava": lambda: tf.LlavaForConditionalGeneration(
        tf.LlavaConfig(
            vision_config=tf.CLIPVisionConfig(**VISION_CONFIG),
            text_config=tf.LlamaConfig(**TEXT_CONFIG),
        )
    ),
}


def run_narrowcast(*arguments):
    command = ["narrowcast", *map(str, arguments), "--json"]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def save_model(name, directory):
    torch.manual_seed(0)
    model = MODELS[name]().to(torch.bfloat16)
    model.save_pretrained(
        directory, max_shard_size="200KB", save_original_format="stack" not in name
    )
    return model


def load_weights(model_class, directory):
    """Returns the state dict that transformers loads, and the keys that the checkpoint lacks."""
    method = json.loads((directory / "config.json").read_text()).get("quantization_config", {})
    dequantize = {
        "compressed-tensors": {"quantization_config": tf.CompressedTensorsConfig(dequantize=True)},
        "mxfp4": {"quantization_config": tf.Mxfp4Config(dequantize=True)},
    }.get(method.get("quant_method"), {})
    model, info = model_class.from_pretrained(
        directory, dtype=torch.bfloat16, output_loading_info=True, **dequantize
    )
    return model.state_dict(), info["missing_keys"]


def find_mismatches(model_class, directory):
    """Returns the weights for which transformers and `narrowcast dequantize` disagree."""
    dense = directory.with_name("dense")
    run_narrowcast("dequantize", directory, dense, "--force")
    actual, missing = load_weights(model_class, dense)
    assert not missing
    expected, missing = load_weights(model_class, directory)
    return [
        k
        for k in actual
        if k in missing or not torch.equal(actual[k], expected[k].to(actual[k].dtype))
    ]


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("format", ["block_fp8", "block_fp8_f32", "mxfp8", "fp4_planar", "nvfp4"])
def test_transformers_loads_default_output(tmp_path, name, format):
    model = save_model(name, tmp_path / "in")
    # gpt-oss's experts stay dense in other formats, which is refused unless --include allows it.
    flags = ["--include=*"] if name == "gpt_oss" and format != "fp4_planar" else []
    report = run_narrowcast(
        "quantize", tmp_path / "in", tmp_path / "out", "--format", format, *flags
    )
    counts = {"llama": 7, "llava": 7, "qwen3_moe": 10, "mixtral": 10}
    counts["gpt_oss"] = 2 if format == "fp4_planar" else 4
    assert len(report["converted"]) == counts[name.split(",")[0]]
    assert find_mismatches(type(model), tmp_path / "out") == []
    dense, _ = load_weights(type(model), tmp_path / "dense")
    for key, original in model.state_dict().items():
        assert (dense[key] - original).float().norm() <= 0.15 * original.float().norm(), key


def test_excluded_layer_stays_dense_after_loader_renames_it(tmp_path):
    model = save_model("llava", tmp_path / "in")
    run_narrowcast(
        "quantize", tmp_path / "in", tmp_path / "out", "--format=nvfp4", "--exclude=o_proj"
    )
    assert find_mismatches(type(model), tmp_path / "out") == []


@pytest.mark.parametrize(
    "name, flags",
    [
        ("llama, 192 wide and tied", ["--format=block_fp8_f32"]),
        ("qwen3_moe", ["--format=nvfp4"]),
        ("gpt_oss", ["--format=block_fp8"]),
    ],
)
def test_transformers_misreads_unportable_output(tmp_path, name, flags):
    model = save_model(name, tmp_path / "in")
    run_narrowcast("quantize", tmp_path / "in", tmp_path / "out", *flags, "--allow-unportable")
    assert find_mismatches(type(model), tmp_path / "out")


def test_transformers_rejects_dense_experts_beside_fp4_layers(tmp_path):
    model = save_model("qwen3_moe", tmp_path / "in")
    flags = "--format=fp4_planar", "--exclude=experts", "--allow-unportable"
    report = run_narrowcast("quantize", tmp_path / "in", tmp_path / "out", *flags)
    assert report["loaders"]["transformers"]["outcome"] == "fails"
    with pytest.raises(RuntimeError, match="conversion of the weights"):
        load_weights(type(model), tmp_path / "out")


def calibrate_scales(layer):
    """Sets a layer's scales from its weights' range, as llm-compressor's observers do."""
    arguments, w = layer.quantization_scheme.weights, layer.weight.data
    global_scale = None
    if hasattr(layer, "weight_global_scale"):
        layer.weight_global_scale.data = global_scale = generate_gparam(w.min(), w.max())
    rows, cols = layer.weight_scale.shape if layer.weight_scale.dim() == 2 else (1, 1)
    blocks = w.view(rows, len(w) // rows, cols, -1)
    scales, _ = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), arguments, global_scale)
    layer.weight_scale.data.copy_(scales.view(layer.weight_scale.shape))


@pytest.mark.parametrize(
    "preset", ["NVFP4A16", "MXFP4A16", "MXFP8A16", "FP8_BLOCK", "FP8_DYNAMIC", "W4A16"]
)
def test_dequantize_matches_compressed_tensors(tmp_path, preset):
    torch.manual_seed(0)
    model = tf.LlamaForCausalLM(tf.LlamaConfig(**TEXT_CONFIG | {"num_hidden_layers": 4})).bfloat16()
    groups = {"group_0": preset_name_to_scheme(preset, ["Linear"])}
    apply_quantization_config(model, QuantizationConfig(config_groups=groups, ignore=["lm_head"]))
    for layer in model.modules():
        if hasattr(layer, "weight_scale"):
            calibrate_scales(layer)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(tmp_path / "in")
    compressor.update_config(tmp_path / "in")
    compressor.decompress_model(model)

    assert len(run_narrowcast("dequantize", tmp_path / "in", tmp_path / "out")["converted"]) == 28
    actual, expected = load_file(tmp_path / "out/model.safetensors"), model.state_dict()
    assert [key for key in actual if not torch.equal(actual[key], expected[key])] == []
    assert set(actual) == {key for key in expected if key.endswith(".weight")}


@pytest.mark.parametrize("name", ["llama", "qwen3_moe"])
def test_dequantize_matches_transformers_fp8(tmp_path, name):
    """Quantizing an entire model needs a GPU, so this applies its quantizer to each tensor."""
    model = save_model(name, tmp_path / "in")
    model.config.quantization_config = tf.FineGrainedFP8Config(modules_to_not_convert=["lm_head"])
    quantize = Fp8Quantize(AutoHfQuantizer.from_config(model.config.quantization_config))
    tensors = {}
    for shard in (tmp_path / "in").glob("*.safetensors"):
        for key, tensor in load_file(shard).items():
            tensors |= quantize.convert({key: tensor}) if "_proj" in key else {key: tensor}
    model.config.save_pretrained(tmp_path / "fp8")
    save_file(tensors, tmp_path / "fp8/model.safetensors", {"format": "pt"})
    assert find_mismatches(type(model), tmp_path / "fp8") == []


def test_gpt2_is_skipped_and_reported(tmp_path):
    tf.GPT2LMHeadModel(
        tf.GPT2Config(vocab_size=96, n_embd=128, n_layer=1, n_head=2)
    ).save_pretrained(tmp_path / "in")
    command = ["narrowcast", "quantize", tmp_path / "in", tmp_path / "out", "--format=block_fp8"]
    result = subprocess.run([*command, "--json"], capture_output=True)
    reasons = [row["reason"] for row in json.loads(result.stdout)["skipped"]]
    assert result.returncode == 1 and sum("transposed" in reason for reason in reasons) == 4


@pytest.mark.parametrize("format", ["hif8", "hif8_rank"])
def test_transformers_rejects_hifloat_output(tmp_path, format):
    model = save_model("llama", tmp_path / "in")
    run_narrowcast("quantize", tmp_path / "in", tmp_path / "out", "--format", format)
    with pytest.raises(ValueError, match="quant_method"):
        load_weights(type(model), tmp_path / "out")
