"""Several formats in one checkpoint, from `--override` or from a second pass."""

import re

import numpy as np
import pytest
from checkpoints import (
    BF16,
    assert_identical,
    get_error,
    get_formats,
    get_report,
    load_tensors,
    make_llama,
    make_matrices,
    make_moe,
    make_normal,
    quantize_model,
    read_config,
    read_dequantized,
    save_directory,
    save_file,
)

import narrowcast as nc


def find_group(directory, module):
    """Returns the config group of a linear layer as compressed-tensors selects it, or None."""
    quantization = read_config(directory)["quantization_config"]

    def matches(entry):
        return re.match(entry[3:], module) if entry.startswith("re:") else entry == module

    if any(map(matches, quantization["ignore"])):
        return None
    groups = quantization["config_groups"]
    named_groups = [group for group in groups.values() if any(map(matches, group["targets"]))]
    (group,) = named_groups or [g for g in groups.values() if g["targets"] == ["Linear"]]
    return group


def check_config_describes_weights(directory):
    names = {"nvfp4": "nvfp4-pack-quantized", "fp4_planar": "mxfp4-pack-quantized"}
    names |= {"block_fp8_f32": "float-quantized", "mxfp8": "mxfp8-quantized", "bf16": None}
    for row in get_report("inspect", directory)["tensors"]:
        if len(row["shape"]) == 2:
            group = find_group(directory, row["name"].removesuffix(".weight"))
            assert (group and group["format"]) == names[row["format"]], row["name"]


def filter_tensors(tensors, text):
    return {name: tensor for name, tensor in tensors.items() if text in name}


@pytest.mark.parametrize("hidden, strategy", [(128, "block"), (192, "channel")])
def test_override_writes_config_groups(client, start_server, tmp_path, hidden, strategy):
    tensors = make_llama(hidden=hidden, layers=11)
    flags = "--override=layers.1.*.k_proj=fp8", "--override=down_proj=mxfp4:floor"
    report = quantize_model(tmp_path, tensors, "nvfp4", *flags)
    formats = get_formats(report["converted"])
    assert [name for name in formats if formats[name] == "block_fp8_f32"] == [
        f"model.layers.1.self_attn.{leaf}_proj.weight" for leaf in "kqv"
    ]
    assert {row["rule"] for row in report["converted"] if "down" in row["name"]} == {"floor"}
    assert "(2 of them)" in report["notes"][0]
    assert {report["loaders"][name]["outcome"] for name in ("transformers", "vllm")} == {"loads"}
    check_config_describes_weights(tmp_path / "out")
    # An engine fuses the layers, and may add a prefix.
    group = find_group(tmp_path / "out", "language_model.model.layers.1.self_attn.qkv_proj")
    assert group["weights"]["strategy"] == strategy

    dense = read_dequantized(tmp_path / "out")
    with nc.connect(start_server("--weights", tmp_path / "out").address) as served:
        for row in report["converted"]:
            if ".layers.1." not in row["name"]:
                continue
            bank = served.bank(row["name"])
            assert bank.format == row["format"]
            identity = np.eye(row["shape"][1], dtype="f4")
            np.testing.assert_allclose(
                served.linear(identity, bank).T, dense[row["name"]].astype("f4"), rtol=2**-7
            )
            if row["format"] == "fp4_planar":
                options = {"block": tuple(row["block"]), "rule": row.get("rule")}
                expected = client.quantize(tensors[row["name"]], row["format"], **options)
                assert (dense[row["name"]] == client.dequantize(expected, dtype="bf16")).all()


@pytest.mark.parametrize("shape, block", [((256, 256), "128x128"), ((2, 4_200_000), "1xall")])
def test_compressed_tensors_fp8_scales_are_rounded_up_to_bf16(client, tmp_path, shape, block):
    tensors = make_matrices({"layers.0.a": shape, "layers.0.b": (32, 32)})
    report = quantize_model(tmp_path, tensors, "nvfp4", "--override=a=fp8", f"--block={block}")
    weight, options = (
        tensors["layers.0.a.weight"],
        {"block": tuple(report["converted"][0]["block"])},
    )
    stored = load_tensors(tmp_path / "out")
    scales = stored["layers.0.a.weight_scale"]
    ratios = scales / client.quantize(weight, "block_fp8_f32", **options).scales
    assert (scales.astype(BF16) == scales).all() and 1 <= ratios.min() <= ratios.max() < 1 + 2**-7
    expected = client.quantize(weight, "block_fp8_f32", scales=scales, **options)
    assert stored["layers.0.a.weight"].tobytes() == expected.data.tobytes()


def test_last_override_decides_fused_group(tmp_path):
    flags = "--override=q_proj=fp8", "--override=v_proj=mxfp4", "--override=lm_head=mxfp8"
    report = quantize_model(tmp_path, make_llama(layers=1), "nvfp4", *flags, "--exclude=o_proj")
    formats = {name.split(".")[-2]: v for name, v in get_formats(report["converted"]).items()}
    assert formats == dict.fromkeys(["q_proj", "k_proj", "v_proj"], "fp4_planar") | dict.fromkeys(
        ["gate_proj", "up_proj", "down_proj"], "nvfp4"
    ) | {"lm_head": "mxfp8"}
    check_config_describes_weights(tmp_path / "out")


def test_override_distinguishes_encoder_from_decoder(tmp_path):
    shapes = {f"model.{part}.layers.0.fc1": (128, 128) for part in ("encoder", "decoder")}
    quantize_model(tmp_path, make_matrices(shapes), "nvfp4", "--override=decoder=fp8")
    check_config_describes_weights(tmp_path / "out")


def test_experts_in_several_formats_need_an_engine_target(tmp_path):
    tensors = make_moe() | make_matrices({"model.layers.0.mlp.shared_experts.w2": (128, 128)})
    source = save_directory(tmp_path / "in", tensors, {"model_type": "qwen3_moe"})
    arguments = "quantize", source, tmp_path / "out", "--format=nvfp4"
    arguments += "--override=layers.1.mlp.experts.0.up_proj=fp8", "--override=shared_experts=mxfp4"
    assert "--target vllm" in get_error(*arguments)
    formats = get_formats(get_report(*arguments, "--target=vllm")["converted"])
    assert set(filter_tensors(formats, "1.mlp.experts").values()) == {"block_fp8_f32"}
    check_config_describes_weights(tmp_path / "out")
    assert find_group(tmp_path / "out", "model.layers.1.mlp.experts.0.w1")["input_activations"]
    # transformers would take a regex that contains "experts" for the routed experts' group.
    shared_group = find_group(tmp_path / "out", "model.layers.0.mlp.shared_experts.w2")
    assert "experts" not in shared_group["targets"][0]


def test_formats_that_no_config_describes_are_refused(tmp_path):
    source = save_directory(tmp_path / "in", make_llama())
    error = get_error("quantize", source, tmp_path / "out", "--format=nvfp4", "--override=mlp=hif8")
    assert "one config cannot describe" in error and "without --override" in error


@pytest.mark.parametrize(
    "first, second",
    [("nvfp4", "fp8"), ("block_fp8", "nvfp4"), ("mxfp8", "mxfp4"), ("mxfp4", "mxfp8")],
)
def test_second_pass_keeps_unselected_layers(tmp_path, first, second):
    quantize_model(tmp_path, make_llama(), first, "--include=self_attn")
    flags = f"--format={second}", "--include=mlp"
    report = get_report("quantize", tmp_path / "out", tmp_path / "second", *flags)
    assert sum("format" in row for row in report["skipped"]) == 8
    flags = f"--format={second}", f"--override=self_attn={first}"
    get_report("quantize", tmp_path / "in", tmp_path / "direct", *flags)
    assert_identical(load_tensors(tmp_path / "second"), load_tensors(tmp_path / "direct"))
    assert read_config(tmp_path / "second") == read_config(tmp_path / "direct")


@pytest.mark.parametrize("flags", [["nvfp4"], ["block_fp8"], ["fp8", "--block=1xall"], ["hif8"]])
def test_second_pass_keeps_large_weight_of_file(tmp_path, flags):
    source = save_file(tmp_path / "in", {"a": make_normal(1100, 4160), "b": make_normal(32, 32)})
    get_report("quantize", source, tmp_path / "first", "--include=a", "--format", *flags)
    get_report("quantize", tmp_path / "first", tmp_path / "second", "--include=b", "--format=mxfp4")
    before, after = (load_tensors(tmp_path / name) for name in ("first", "second"))
    del before["b"], after["b_packed"], after["b_scale"]
    assert_identical(after, before)
    assert (
        read_dequantized(tmp_path / "second")["a"] == read_dequantized(tmp_path / "first")["a"]
    ).all()


def test_override_extends_to_fused_layers_that_include_omits(tmp_path):
    quantize_model(tmp_path, make_llama(), "nvfp4", "--include=mlp", "--override=q_proj=fp8")
    tensors = load_tensors(tmp_path / "out")
    for leaf in "q_proj", "k_proj", "v_proj":
        assert f"model.layers.0.self_attn.{leaf}.weight_scale" in tensors


def test_second_pass_rejects_unequal_global_scales_of_fused_layers(tmp_path):
    quantize_model(tmp_path, make_llama(), "nvfp4", "--include=mlp")
    tensors = load_tensors(tmp_path / "out")
    name = "model.layers.0.mlp.up_proj.weight_global_scale"
    (shard,) = (tmp_path / "out").glob("*.safetensors")
    save_file(shard, tensors | {name: 2 * tensors[name]})
    flags = "--format=nvfp4", "--include=self_attn"
    assert "one global scale" in get_error("quantize", shard.parent, tmp_path / "second", *flags)


def test_second_pass_reports_layers_that_it_cannot_keep(tmp_path):
    quantize_model(tmp_path, make_llama(), "nvfp4")
    flags = "--format=hif8", "--include=mlp"
    report = get_report("quantize", tmp_path / "out", tmp_path / "second", *flags)
    assert "are written dense, because one config cannot describe" in report["notes"][0]
    assert_identical(
        filter_tensors(load_tensors(tmp_path / "second"), "self_attn"),
        filter_tensors(read_dequantized(tmp_path / "out"), "self_attn"),
    )
