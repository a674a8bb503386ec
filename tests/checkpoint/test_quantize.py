"""The weights that `narrowcast quantize` selects, and the bytes that it writes."""

import re

import numpy as np
import pytest
from checkpoints import (
    BF16,
    E4M3,
    assert_identical,
    get_error,
    get_names,
    get_report,
    is_identical,
    load_tensors,
    make_llama,
    make_matrices,
    make_moe,
    make_normal,
    quantize_model,
    read_config,
    read_files,
    run_narrowcast,
    save_directory,
    save_file,
)

FORMATS = ["block_fp8", "block_fp8_f32", "mxfp8", "fp4_planar", "nvfp4", "hif8", "hif8_rank"]


def get_leaf_names(rows):
    return {name.split(".")[-2] for name in get_names(rows)}


def compute_round_trip(client, w, row, stored):
    """Round-trips `w` through the SDK with the options in `row` and the stored global scale."""
    options = {"block": tuple(row["block"]), "rule": row.get("rule")}
    if row["format"] == "nvfp4":
        options["global_scale"] = (1 / stored[row["name"] + "_global_scale"]).reshape(w.shape[:-2])
    return client.dequantize(client.quantize(w, row["format"], **options), dtype="f32")


def check_against_sdk(client, tmp_path, source, tensors, *flags):
    result = get_report("quantize", source, tmp_path / "q", "--force", *flags)
    get_report("dequantize", tmp_path / "q", tmp_path / "d", "--dtype=f32", "--force")
    stored = load_tensors(tmp_path / "q")
    converted = {
        r["name"]: compute_round_trip(client, tensors[r["name"]], r, stored)
        for r in result["converted"]
    }
    assert_identical(load_tensors(tmp_path / "d"), tensors | converted)
    return result


@pytest.mark.parametrize("format", FORMATS)
def test_quantize_directory_matches_sdk_for_linear_layers(client, tmp_path, format):
    tensors = make_llama()
    source = save_directory(tmp_path / "in", tensors, shards=3)
    before = read_files(source)
    result = check_against_sdk(client, tmp_path, source, tensors, "--format", format)
    assert get_names(result["converted"]) == {name for name in tensors if "_proj" in name}
    assert result["output_bytes"] == sum(map(len, read_files(tmp_path / "q").values()))
    assert read_files(source) == before
    assert read_config(tmp_path / "d") == read_config(source)
    formats = {row["format"] for row in get_report("inspect", tmp_path / "q")["tensors"]}
    assert formats == {format, "bf16"}


def test_quantize_file_converts_all_compatible_matrices(client, tmp_path):
    tensors = {
        "w": make_normal(130, 96),
        "embed": make_normal(8, 32, dtype="f2"),
        "unaligned": make_normal(4, 48),
    }
    tensors |= {
        "experts": make_normal(3, 4, 64, dtype="f4"),
        "conv": make_normal(4, 4, 32),
        "v": make_normal(32),
    }
    tensors |= {"wide": make_normal(4, 32, dtype="f8"), "ids": np.ones((4, 32), "i8")}
    source = save_file(tmp_path / "in", tensors)
    for format, unaligned in [
        ("mxfp4", set()),
        ("nvfp4", {"unaligned"}),
        ("block_fp8", {"unaligned"}),
    ]:
        result = check_against_sdk(client, tmp_path, source, tensors, "--format", format)
        assert get_names(result["converted"]) == {"w", "embed", "experts"} | unaligned
        assert all(row["reason"] for row in result["skipped"])


@pytest.mark.parametrize(
    "shape, format, block",
    [
        ((1100, 4096), "nvfp4", "1x16"),
        ((130, 33000), "block_fp8", "128x128"),
        ((1100, 4100), "block_fp8_f32", "allxall"),
        ((70000, 65), "block_fp8", "allx7"),
        ((1, 4200000), "hif8_rank", "1xall"),
        ((1, 4200000), "mxfp4", "1x32"),
        ((70, 256, 128), "nvfp4", "1x16"),
    ],
)
def test_tiled_quantization_matches_single_call(client, tmp_path, shape, format, block):
    w = make_normal(*shape)
    w[..., -1, -1] = 3
    source = save_file(tmp_path / "in", {"experts": w})
    check_against_sdk(
        client, tmp_path, source, {"experts": w}, "--format", format, "--block", block
    )


@pytest.mark.parametrize(
    "shape, first_flags, second_flags",
    [
        ((700, 3200), ["block_fp8_f32"], ["nvfp4"]),
        ((700, 3200), ["nvfp4"], ["mxfp4"]),
        ((1000, 4320), ["mxfp4"], ["block_fp8", "--block=1000x7"]),
        ((1000, 4320), ["block_fp8", "--block=48x100"], ["block_fp8_f32", "--block=1000x7"]),
    ],
)
def test_requantization_matches_conversion_through_f32(tmp_path, shape, first_flags, second_flags):
    source = save_file(tmp_path / "in", {"w": make_normal(*shape)})
    get_report("quantize", source, tmp_path / "a", "--format", *first_flags)
    get_report("quantize", tmp_path / "a", tmp_path / "direct", "--format", *second_flags)
    get_report("dequantize", tmp_path / "a", tmp_path / "f32", "--dtype=f32")
    get_report("quantize", tmp_path / "f32", tmp_path / "twice", "--format", *second_flags)
    assert (tmp_path / "direct").read_bytes() == (tmp_path / "twice").read_bytes()


def test_gpt_oss_experts_are_transposed_on_write_and_read(client, tmp_path):
    name = "model.layers.0.mlp.experts.gate_up_proj"
    tensors = {name: make_normal(2, 1056, 2100), name + "_bias": make_normal(2, 2100)} | make_llama(
        layers=1
    )
    result = quantize_model(
        tmp_path, tensors, "mxfp4", "--rule=floor", config={"model_type": "gpt_oss"}
    )
    assert get_names(result["converted"]) == {name}
    q = client.quantize(tensors[name].transpose(0, 2, 1), "mxfp4", rule="floor")
    assert is_identical(
        load_tensors(tmp_path / "out")[name + "_blocks"], q.data.reshape(2, 2100, 33, 16)
    )
    get_report("dequantize", tmp_path / "out", tmp_path / "d")
    values = client.dequantize(q, dtype="bf16").transpose(0, 2, 1)
    assert_identical(load_tensors(tmp_path / "d"), tensors | {name: values})

    flags = "--format=mxfp4:floor", "--include=experts"
    (layer,) = get_report("compare", tmp_path / "in", *flags)["layers"]
    before, after = tensors[name].astype("f8"), values.astype("f8")
    error = np.linalg.norm(after - before) / np.linalg.norm(before)
    assert layer["formats"][0]["error"] == pytest.approx(error, rel=1e-6)


def test_fused_layers_share_global_scale(tmp_path):
    magnitudes = {
        "gate_proj": 1,
        "up_proj": 4,
        "down_proj": 2,
        "q_proj": 8,
        "k_proj": 1,
        "v_proj": 2,
    }
    tensors = {f"layers.0.{k}.weight": np.full((16, 32), v, BF16) for k, v in magnitudes.items()}
    source = save_directory(tmp_path / "in", tensors, shards=6)
    get_report("quantize", source, tmp_path / "out", "--format=nvfp4")
    stored = load_tensors(tmp_path / "out")
    maxima = [2688 / stored[name + "_global_scale"].item() for name in tensors]
    assert maxima == pytest.approx([4, 4, 2, 8, 8, 8])
    assert maxima[0] == maxima[1] and maxima[3] == maxima[4] == maxima[5]


def test_division_by_stored_global_scale_matches_in_bf16(tmp_path):
    tensors = {f"w{i}": make_normal(64, 64) / np.array(4, BF16) for i in range(128)}
    for i, w in enumerate(tensors.values()):
        w[0, 0] = (128 + i) / 4096
    get_report("quantize", save_file(tmp_path / "in", tensors), tmp_path / "q", "--format=nvfp4")
    get_report("dequantize", tmp_path / "q", tmp_path / "multiplied")
    get_report(
        "dequantize",
        save_file(tmp_path / "foreign", load_tensors(tmp_path / "q")),
        tmp_path / "divided",
    )
    assert_identical(load_tensors(tmp_path / "divided"), load_tensors(tmp_path / "multiplied"))


def test_tied_embeddings_do_not_add_lm_head(tmp_path):
    tensors = make_llama()
    del tensors["lm_head.weight"]
    quantize_model(tmp_path, tensors, "block_fp8", "--exclude=lm_head")
    stored = load_tensors(tmp_path / "out")
    assert not any("lm_head" in name for name in stored)
    assert is_identical(stored["model.embed_tokens.weight"], tensors["model.embed_tokens.weight"])
    quantization = read_config(tmp_path / "out")["quantization_config"]
    assert "lm_head" in quantization["modules_to_not_convert"]
    assert set(quantization["ignored_layers"]) >= set(quantization["modules_to_not_convert"])
    assert quantization["scale_fmt"] == "ue8m0"
    assert stored["model.layers.0.mlp.up_proj.weight"].dtype == E4M3
    assert stored["model.layers.0.mlp.up_proj.weight_scale_inv"].dtype == "f4"


def test_transposed_layers_are_skipped_and_reported(tmp_path):
    shapes = {"h.0.attn.c_attn": (128, 384), "h.0.attn.c_proj": (128, 128), "wte": (256, 128)}
    source = save_directory(tmp_path / "in", make_matrices(shapes), {"model_type": "gpt2"})
    result = run_narrowcast("quantize", source, tmp_path / "out", "--format=mxfp4")
    assert result.returncode == 1 and not (tmp_path / "out").exists()
    assert re.search(r"Skipped, transposed.*: 2 tensors", result.stdout)
    # GPT-BigCode uses the same names for linear layers.
    shapes["h.0.attn.c_attn"] = (384, 128)
    source = save_directory(
        tmp_path / "linear", make_matrices(shapes), {"model_type": "gpt_bigcode"}
    )
    assert len(get_report("quantize", source, tmp_path / "out", "--format=mxfp4")["converted"]) == 2


def test_quantize_skips_modules_other_than_linear_layers(tmp_path):
    dense = ["visual.blocks.0.attn.qkv", "multi_modal_projector.0", "mtp.layers.0.mlp.up_proj"]
    dense += ["layers.0.mlp.gate", "layers.0.mlp.router.proj", "layers.0.mlp.shared_expert_gate"]
    dense += [
        "layers.9.embed_tokens",
        "layers.9.eh_proj",
        "layers.9.shared_head.head",
        "pooler.dense",
    ]
    dense += ["layers.1.mixer.in_proj", "block.0.attn.relative_attention_bias"]
    quantized = [
        "layers.0.mlp.gate_proj",
        "layers.0.mlp.experts.0.w2",
        "layers.2.linear_attn.out_proj",
    ]
    tensors = make_matrices(
        dict.fromkeys(dense + quantized, (128, 128)) | {"layers.1.conv1d": (128, 1, 128)}
    )
    tensors |= {
        f"layers.{k}": make_normal(128, 128) for k in ["1.mixer.A_log", "2.linear_attn.A_log"]
    }
    tensors |= {
        "layers.1.mixer.D": make_normal(4),
        "layers.3.experts.down_proj": make_normal(2, 128, 128),
    }
    config = {"model_type": "unlisted"}
    result = quantize_model(tmp_path, tensors, "block_fp8", "--include=*", config=config)
    assert get_names(result["converted"]) == {name + ".weight" for name in quantized}
    quantization = read_config(tmp_path / "out")["quantization_config"]
    expected = {*dense, "lm_head", "layers.3.experts"}
    assert set(quantization["modules_to_not_convert"]) == expected - {"layers.0.mlp.gate"} | {
        r"layers\.0\.mlp\.gate$"
    }
    assert set(quantization["ignored_layers"]) == expected | {"visual"}  # The root is for SGLang.
    # This is how transformers matches the patterns.
    patterns = quantization["modules_to_not_convert"]
    skipped = [
        n for n in dense + quantized if any(re.match(p, n) or n.endswith(p) for p in patterns)
    ]
    assert skipped == dense


def test_lora_adapter_is_skipped_and_reported(tmp_path):
    shapes = {"layers.0.q_proj.lora_A": (32, 128), "layers.0.q_proj.lora_B": (128, 32)}
    source = save_directory(tmp_path / "in", make_matrices(shapes))
    result = run_narrowcast("quantize", source, tmp_path / "out", "--format=block_fp8")
    assert result.returncode == 1 and not (tmp_path / "out").exists()
    assert re.search(r"Skipped, part of a LoRA adapter.*: 2 tensors", result.stdout)


def test_incompatible_layer_skips_its_fused_group(tmp_path):
    result = quantize_model(tmp_path, make_llama(intermediate=1024, kv_size=64), "block_fp8")
    assert get_leaf_names(result["converted"]) == {"o_proj", "gate_proj", "up_proj", "down_proj"}
    assert "The block stays 128x128" in result["notes"][0]


@pytest.mark.parametrize(
    "flags, block",
    [([], 64), (["--block=32x32"], 32), (["--allow-unportable"], 128)],
)
def test_partial_blocks_require_allow_unportable(tmp_path, flags, block):
    result = quantize_model(tmp_path, make_llama(hidden=192, intermediate=320), "block_fp8", *flags)
    assert read_config(tmp_path / "out")["quantization_config"]["weight_block_size"] == [block] * 2
    assert len(result["converted"]) == 14
    assert any("The block is 64x64" in note for note in result["notes"]) == (not flags)
    explicit_flags = ["--format=block_fp8", "--block=128x128"]
    assert "every tensor" in get_error("quantize", tmp_path / "in", tmp_path / "x", *explicit_flags)


@pytest.mark.parametrize("flags, format", [([], "fp4_planar"), (["--allow-unportable"], "nvfp4")])
def test_nvfp4_experts_require_allow_unportable(tmp_path, flags, format):
    shapes = {"layers.0.mlp.experts.0.up_proj": (32, 32), "layers.0.o_proj": (32, 32)}
    result = quantize_model(tmp_path, make_matrices(shapes), "nvfp4", *flags)
    assert [row["format"] for row in result["converted"]] == [format, "nvfp4"]
    assert bool(result["notes"]) == (not flags)


@pytest.mark.parametrize(
    "flags, expected",
    [
        (["--include=*mlp*"], {"gate_proj", "up_proj", "down_proj"}),
        (["--include=o_proj", "--include=lm_head"], {"o_proj", "lm_head"}),
        (["--exclude=self_attn", "--exclude=up_proj"], {"down_proj"}),
        (["--include=*.mlp.*", "--exclude=*down*"], {"gate_proj", "up_proj"}),
    ],
)
def test_include_and_exclude_select_weights(tmp_path, flags, expected):
    tensors = make_llama() | {"model.layers.0.mlp.gate.weight": make_normal(4, 128)}
    assert (
        get_leaf_names(quantize_model(tmp_path, tensors, "mxfp4", "--dry-run", *flags)["converted"])
        == expected
    )
    assert list(tmp_path.iterdir()) == [tmp_path / "in"]


@pytest.mark.parametrize(
    "flags, status, cause",
    [
        (["--format=fp5"], 2, "nvfp4"),
        (["--format=nvfp4", "--block=1x32"], 2, "1x16"),
        (["--format=block_fp8", "--block=128"], 2, "ROWSxCOLS"),
        (["--format=block_fp8", "--rule=search"], 2, "rceil"),
        (["--format=block_fp8:search"], 2, "rceil"),
        (["--format=nvfp4:search", "--rule=nearest"], 2, "contradicts --rule"),
        (["--format=nvfp4:calibrated"], 2, "narrowcast-torch quantize"),
        (["--format=nvfp4", "--override=w"], 2, "PATTERN=FORMAT"),
        (["--format=nvfp4", "--override=w=fp5"], 2, "--override"),
        (["--format=nvfp4", "--override=x=fp8"], 1, "matches no"),
        (["--format=nvfp4", "--target=ollama"], 2, "transformers, vllm, sglang"),
        (["--format=nvfp4", "--target=vllm", "--allow-unportable"], 2, "contradicts --target"),
        (["--format=hif8", "--target=vllm"], 2, "--format fp8"),
        (["--format=nvfp4", "--target=vllm"], 1, "model directory"),
        (["--format=fp8", "--activations"], 2, "only to nvfp4"),
        (["--format=mxfp4", "--exclude=^w$"], 1, "matches no"),
    ],
)
def test_quantize_rejects_invalid_flags(tmp_path, flags, status, cause):
    tensors = {"w": make_normal(4, 32)}
    source = save_file(tmp_path / "in", tensors)
    assert cause in get_error("quantize", source, tmp_path / "out", *flags, status=status)


def test_quantize_rejects_tensor_name_conflict(tmp_path):
    source = save_file(tmp_path / "in", {"w": make_normal(4, 32), "w_scale": make_normal(4)})
    assert '"w_scale" conflicts' in get_error(
        "quantize", source, tmp_path / "out", "--format=mxfp4"
    )


@pytest.mark.parametrize("format, sizes", [("block_fp8", [1, 2]), ("mxfp4", [1, 2, 4, 8])])
def test_report_lists_tensor_parallel_sizes(tmp_path, format, sizes):
    config = {"num_attention_heads": 8, "num_key_value_heads": 2}
    tensors = make_llama(hidden=512, intermediate=768, kv_size=256, layers=1)
    assert (
        quantize_model(tmp_path, tensors, format, config=config)["tensor_parallel_sizes"] == sizes
    )


def test_quantize_copies_other_files_except_stale_weights(tmp_path):
    source = save_directory(tmp_path / "in", make_llama(layers=1), shards=2)
    copied = ["tokenizer.model", "1_Pooling/config.json", "2_Dense/model.safetensors", "empty.py"]
    stale = ["pytorch_model.bin", "pytorch_model.bin.index.json", "consolidated.safetensors"]
    stale += ["diffusion_pytorch_model.bin"]
    stale += ["original/params.json", "onnx/model.onnx", ".git/config", "hf_quant_config.json"]
    for name in copied + stale:
        (source / name).parent.mkdir(exist_ok=True)
        (source / name).write_text("" if "empty" in name else name)
    result = get_report("quantize", source, tmp_path / "out", "--format=mxfp4")
    before, after = read_files(source), read_files(tmp_path / "out")
    assert set(after) == set(before) - set(stale)
    assert all(after[name] == before[name] for name in copied)
    assert set(result["omitted_files"]) == {name.split("/")[0] for name in stale}


@pytest.mark.parametrize("declares_count", [True, False])
def test_numbered_prediction_layer_stays_dense(tmp_path, declares_count):
    config = {"model_type": "glm4_moe", "num_hidden_layers": 1}
    tensors = make_moe()
    if declares_count:
        config["num_nextn_predict_layers"] = 1
    else:
        tensors["model.layers.1.eh_proj.weight"] = make_normal(128, 256)
    result = quantize_model(tmp_path, tensors, "nvfp4", config=config)
    expected = {name for name in tensors if ".layers.0." in name and "_proj" in name}
    assert get_names(result["converted"]) == expected
    flags = "--format=nvfp4", "--exclude=layers.1"
    get_report("quantize", tmp_path / "in", tmp_path / "excluded", *flags)
    assert read_files(tmp_path / "excluded") == read_files(tmp_path / "out")


@pytest.mark.parametrize(
    "format, flags, rules",
    [
        ("block_fp8", [], ["rceil", "rceil"]),
        ("fp4_planar", [], ["even", "even"]),
        ("nvfp4", [], ["even", "search"]),
        ("nvfp4", ["--rule=nearest"], ["even", "nearest"]),
        ("nvfp4:nearest", [], ["even", "nearest"]),
        ("nvfp4", ["--rule=search"], ["search", "search"]),
    ],
)
def test_rule_selection_for_expert_and_attention_layer(tmp_path, format, flags, rules):
    shapes = {"layers.0.mlp.experts.0.up_proj": (32, 32), "layers.0.o_proj": (32, 32)}
    result = quantize_model(tmp_path, make_matrices(shapes), format, *flags)
    assert [row["rule"] for row in result["converted"]] == rules


def test_repeatable_flag_is_accepted_before_paths(tmp_path):
    source = save_directory(tmp_path / "in", make_llama(), None)
    flags = "--format", "block_fp8", "--exclude", "self_attn", "--exclude", "up_proj"
    before = get_report("quantize", *flags, source, tmp_path / "before")
    after = get_report("quantize", source, tmp_path / "after", *flags)
    assert get_names(before["converted"]) == get_names(after["converted"])
    assert "up_proj" not in get_leaf_names(before["converted"])
