"""Reading every storage convention, files written by other tools, and corrupt files."""

import json
import pickle

import ml_dtypes
import numpy as np
import pytest
from checkpoints import (
    BF16,
    E4M3,
    E8M0,
    INDEX_NAME,
    assert_identical,
    get_error,
    get_names,
    get_report,
    load_tensors,
    make_llama,
    make_normal,
    read_config,
    read_files,
    read_header,
    run_narrowcast,
    save_directory,
    save_file,
)

import narrowcast as nc

RANDOM = np.random.default_rng(1)
FP8 = (make_normal(200, 300, dtype="f4") * 4000).astype(E4M3)
FP4 = RANDOM.integers(0, 256, (6, 32), np.uint8)
EXPONENTS = RANDOM.integers(110, 130, (6, 2), np.uint8)
NV_SCALES = RANDOM.integers(1, 127, (6, 4), np.uint8).view(E4M3)
SCALES = RANDOM.uniform(1e-3, 1e-2, (2, 3)).astype("f4")
ROW_SCALES = RANDOM.uniform(1e-3, 1e-2, (200, 1)).astype(BF16)


def unpack_fp4(pairs):
    codes = np.stack([pairs & 15, pairs >> 4], -1).reshape(*pairs.shape[:-1], -1)
    return codes.view(ml_dtypes.float4_e2m1fn).astype("f4")


def apply_scales(codes, scales, rows, cols):
    expanded = scales.astype("f4").repeat(rows, -2).repeat(cols, -1)
    return codes.astype("f4") * expanded[..., : codes.shape[-2], : codes.shape[-1]]


E8M0_SCALES = EXPONENTS.reshape(4, 3)[:2].view(E8M0)
MXFP4 = apply_scales(unpack_fp4(FP4), EXPONENTS.view(E8M0), 1, 32)
INT4 = np.stack([FP4 & 15, FP4 >> 4], -1).reshape(6, 64).astype("f4") - 8
INT4_TENSORS = {"weight_packed": FP4.view("i4"), "weight_shape": np.array([6, 64])}
GLOBAL_SCALE = np.array([2688 / 0.21875], "f4")
CONVENTIONS = {
    "fp8": ({"weight": FP8, "weight_scale_inv": SCALES}, apply_scales(FP8, SCALES, 128, 128)),
    "fp8, e8m0": (
        {"weight": FP8, "weight_scale_inv": E8M0_SCALES},
        apply_scales(FP8, E8M0_SCALES, 128, 128),
    ),
    "fp8, f16 scales": (
        {"weight": FP8, "weight_scale_inv": SCALES.astype("f2")},
        apply_scales(FP8, SCALES.astype("f2"), 128, 128),
    ),
    "fp8, one scale": (
        {"weight": FP8, "weight_scale": np.array(0.5, "f4"), "input_scale": np.array(2, "f4")},
        FP8.astype("f4") / 2,
    ),
    "fp8, by row": (
        {"weight": FP8, "weight_scale": ROW_SCALES},
        apply_scales(FP8, ROW_SCALES, 1, 300),
    ),
    "mxfp4": ({"weight_packed": FP4, "weight_scale": EXPONENTS}, MXFP4),
    "nvfp4": (
        {"weight_packed": FP4, "weight_scale": NV_SCALES, "weight_global_scale": GLOBAL_SCALE},
        apply_scales(unpack_fp4(FP4), NV_SCALES.astype("f4") / GLOBAL_SCALE, 1, 16),
    ),
    "modelopt": (
        {
            "weight": FP4,
            "weight_scale": NV_SCALES,
            "weight_scale_2": (1 / GLOBAL_SCALE).reshape(()),
        },
        apply_scales(unpack_fp4(FP4), NV_SCALES.astype("f4") * (1 / GLOBAL_SCALE), 1, 16),
    ),
    "deepseek-v4": (
        {"weight": FP8, "scale": E8M0_SCALES},
        apply_scales(FP8, E8M0_SCALES, 128, 128),
    ),
    "deepseek-v4, fp4": ({"weight": FP4.view("i1"), "scale": EXPONENTS.view(E8M0)}, MXFP4),
    "mistral": (
        {"weight": FP8, "qscale_weight": np.array(0.5, BF16), "qscale_act": np.array(2, BF16)},
        FP8.astype("f4") / 2,
    ),
    "mistral, blocks": (
        {"weight": FP8, "qscale_weight": SCALES},
        apply_scales(FP8, SCALES, 128, 128),
    ),
    "int4": (
        INT4_TENSORS | {"weight_scale": ROW_SCALES[:12].reshape(6, 2)},
        apply_scales(INT4, ROW_SCALES[:12].reshape(6, 2), 1, 32),
    ),
    "int4, by row": (
        INT4_TENSORS | {"weight_scale": ROW_SCALES[:6], "weight_shape": np.array([6, 64], "i4")},
        apply_scales(INT4, ROW_SCALES[:6], 1, 64),
    ),
    "gpt-oss": (
        {"weight_blocks": FP4.reshape(2, 3, 2, 16), "weight_scales": EXPONENTS.reshape(2, 3, 2)},
        MXFP4.reshape(2, 3, 64).transpose(0, 2, 1),
    ),
}


@pytest.mark.parametrize("convention", CONVENTIONS)
def test_dequantize_convention_with_tensors_across_shards(tmp_path, convention):
    stored, values = CONVENTIONS[convention]
    tensors = {f"a.{name}": array for name, array in stored.items()}
    norm = {"norm.scale": make_normal(7)}
    source = save_directory(tmp_path / "in", tensors | norm, shards=3)
    for name, dtype in [("bf16", BF16), ("f32", "f4")]:
        get_report("dequantize", source, tmp_path / name, "--dtype", name)
        assert_identical(load_tensors(tmp_path / name), {"a.weight": values.astype(dtype)} | norm)
        index = json.loads((tmp_path / name / INDEX_NAME).read_text())
        assert set(index["weight_map"]) == {"a.weight", "norm.scale"}
        assert index["metadata"]["total_size"] == values.astype(dtype).nbytes + 14


@pytest.mark.parametrize(
    "changes, cause",
    [
        ({"weight_shape": np.array([6, 32])}, "packs 32 columns into 8 words"),
        ({"weight_scale": ROW_SCALES[:18].reshape(6, 3)}, "does not cover"),
        ({"weight_zero_point": FP4.view("i4")}, "weight_zero_point"),
        ({"weight_g_idx": np.zeros(64, "i4")}, "weight_g_idx"),
    ],
)
def test_rejects_integers_other_than_symmetric_int4(tmp_path, changes, cause):
    stored = INT4_TENSORS | {"weight_scale": ROW_SCALES[:6]} | changes
    source = save_file(tmp_path / "in", {f"a.{name}": array for name, array in stored.items()})
    assert cause in get_error("dequantize", source, tmp_path / "out")


# The larger shape has more elements in a matrix than a tile has.
@pytest.mark.parametrize("expert_count, rows, cols", [(3, 48, 64), (2, 1100, 2048)])
@pytest.mark.parametrize("format", ["fp8", "nvfp4"])
def test_modelopt_stack_converts_as_its_dense_values_do(tmp_path, format, expert_count, rows, cols):
    """ModelOpt stores Llama 4's codes and scales as `[experts, in, out]`, with shared scalars."""
    random = np.random.default_rng(2)
    scalar = np.array(0.003, "f4")
    if format == "fp8":
        codes = random.integers(0, 127, (expert_count, rows, cols), np.uint8).view(E4M3)
        stored, values = {"": codes.mT, "_weight_scale": scalar}, codes.astype("f4") * scalar
    else:
        codes = random.integers(0, 256, (expert_count, rows, cols // 2), np.uint8)
        scales = random.integers(1, 127, (expert_count, rows, cols // 16), np.uint8).view(E4M3)
        stored = {"": codes.mT, "_weight_scale": scales.mT, "_weight_scale_2": scalar}
        values = apply_scales(unpack_fp4(codes), scales.astype("f4") * scalar, 1, 16)
    name = "feed_forward.experts.down_proj"
    tensors = {name + suffix: array for suffix, array in stored.items()}
    source = save_file(tmp_path / "in", tensors | {f"{name}_input_scale": scalar})
    get_report("dequantize", source, tmp_path / "dense", "--dtype=f32")
    assert_identical(load_tensors(tmp_path / "dense"), {name: values.mT})
    for path in [source, tmp_path / "dense"]:
        get_report("quantize", path, f"{path}.fp8", "--format=block_fp8")
    assert_identical(load_tensors(tmp_path / "in.fp8"), load_tensors(tmp_path / "dense.fp8"))


def test_serves_int4_weight_and_modelopt_stack(tmp_path, start_server):
    int4_tensors, int4_values = CONVENTIONS["int4"]
    codes, scales = FP4.reshape(2, 3, 32), NV_SCALES.reshape(2, 3, 4)
    tensors = {f"a.{name}": array for name, array in int4_tensors.items()}
    tensors |= {"b": codes.mT, "b_weight_scale": scales.mT, "b_weight_scale_2": np.array(2, "f4")}
    server = start_server("--weights", str(save_file(tmp_path / "in", tensors)))
    identity = np.eye(64, dtype="f4")
    with nc.connect(server.address, timeout=60) as client:
        matrix = client.linear(identity, client.bank("a.weight"))
        stack = client.linear(identity, client.bank("b"), experts=np.ones((64, 1), "i4"))[:, 0]
    np.testing.assert_array_equal(matrix.T, int4_values)
    stack_values = apply_scales(unpack_fp4(codes), 2 * scales.astype("f4"), 1, 16)
    np.testing.assert_array_equal(stack.T, stack_values[1])


def test_cache_scales_are_dropped_only_from_quantized_input(tmp_path):
    scalar = np.array(0.5, "f4")
    names = ["attn.k_proj.k_scale", "attn.v_scale", "attention.k_fake_quantizer.qscale_act"]
    cache_scales = dict.fromkeys(names, scalar)
    learned = {"other.k_scale": make_normal(8)}
    tensors = {"a.weight": FP8, "a.weight_scale": scalar} | cache_scales | learned
    report = get_report("dequantize", save_file(tmp_path / "in", tensors), tmp_path / "out")
    assert sorted(load_tensors(tmp_path / "out")) == ["a.weight", "other.k_scale"]
    assert any("cache scales are dropped (3)" in note for note in report["notes"])
    dense = save_file(tmp_path / "dense", {"a.weight": make_normal(4, 32)} | cache_scales)
    get_report("quantize", dense, tmp_path / "quantized", "--format=mxfp4")
    get_report("dequantize", tmp_path / "quantized", tmp_path / "restored")
    assert set(names) <= set(load_tensors(tmp_path / "restored"))


@pytest.mark.parametrize("overlay_name", ["a-overlay.safetensors", "z-overlay.safetensors"])
def test_index_decides_between_duplicate_tensors(tmp_path, overlay_name):
    tensors = make_llama(layers=1)
    overlay = {"model.layers.0.mlp.up_proj.weight": make_normal(256, 128, seed=99)}
    source = save_directory(tmp_path / "in", tensors, shards=2)
    save_file(source / overlay_name, overlay)
    index = json.loads((source / INDEX_NAME).read_text())
    index["weight_map"] |= dict.fromkeys(overlay, overlay_name)
    (source / INDEX_NAME).write_text(json.dumps(index))
    report = get_report("quantize", source, tmp_path / "out", "--format=mxfp4")
    assert any("Duplicate tensors" in note for note in report["notes"])
    merged = save_directory(tmp_path / "merged", tensors | overlay)
    get_report("quantize", merged, tmp_path / "expected", "--format=mxfp4")
    assert_identical(load_tensors(tmp_path / "out"), load_tensors(tmp_path / "expected"))
    (source / INDEX_NAME).unlink()
    assert "is in both" in get_error("inspect", source)


def test_two_copies_of_model_are_never_merged(tmp_path):
    tensors = make_llama(layers=1)
    renamed = {
        name.removeprefix("model.").replace("embed_tokens", "tok_embeddings"): array
        for name, array in tensors.items()
        if name.startswith("model.")
    }
    source = save_directory(tmp_path / "in", tensors, shards=2)
    (source / INDEX_NAME).unlink()
    copy = save_file(source / "consolidated.safetensors", renamed)
    assert get_names(get_report("inspect", source)["tensors"]) == set(tensors)
    report = get_report("quantize", source, tmp_path / "out", "--format=mxfp4")
    assert report["omitted_files"] == {copy.name: "another copy of the weights"}
    for name in ["original.safetensors", "original-00001-of-00001.safetensors"]:
        copy = copy.rename(source / name)
        message = get_error("quantize", source, tmp_path / "out2", "--format=mxfp4")
        assert "two copies of a model" in message and name in message


@pytest.mark.parametrize("dtype", [BF16, "f2", "f4", "f8"])
def test_copied_tensor_with_nan_is_refused_and_with_inf_is_reported(tmp_path, dtype):
    norm = np.ones(2_200_000, dtype)  # Spans several tiles.
    norm[[5, -1]] = np.inf, -np.inf
    source = save_file(tmp_path / "in", {"a.weight": make_normal(4, 32), "norm": norm})
    report = get_report("quantize", source, tmp_path / "out", "--format=mxfp4")
    assert any('"norm"' in note and "2 infinite" in note for note in report["notes"])
    norm[-2] = np.nan
    save_file(source, {"a.weight": make_normal(4, 32), "norm": norm})
    message = get_error("quantize", source, tmp_path / "out2", "--format=mxfp4")
    assert '"norm"' in message and "NaN at element 2199998" in message
    assert not (tmp_path / "out2").exists()


@pytest.mark.parametrize("shape", [(6,), (6, 1)])
def test_dequantize_hifp8_with_per_row_scales(tmp_path, client, shape):
    codes, scales = FP4 % 127, np.arange(1, 7, dtype="f4") / 7
    tensors = {"a.weight_uint8": codes, "a.weight_scale": scales.reshape(shape)}
    get_report("dequantize", save_file(tmp_path / "in", tensors), tmp_path / "out")
    q = nc.Quantized(format="hif8_rank", shape=(6, 32), data=codes, scales=scales[:, None])
    assert_identical(
        load_tensors(tmp_path / "out"), {"a.weight": client.dequantize(q, dtype="bf16")}
    )


def test_dequantize_uses_block_from_config(tmp_path):
    tensors = {"a.weight": FP8, "a.weight_scale_inv": SCALES}
    config = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [100, 100]}}
    get_report("dequantize", save_directory(tmp_path / "in", tensors, config), tmp_path / "out")
    assert_identical(
        load_tensors(tmp_path / "out"),
        {"a.weight": apply_scales(FP8, SCALES, 100, 100).astype(BF16)},
    )
    assert read_config(tmp_path / "out") == {}
    config["quantization_config"]["weight_block_size"] = [64, 64]
    assert "64x64 blocks" in get_error(
        "inspect", save_directory(tmp_path / "mismatched", tensors, config)
    )


@pytest.mark.parametrize(
    "tensors, invalid_name",
    [
        ({"a.weight": FP8}, "a.weight"),
        ({"a.weight": FP8, "a.weight_sf": SCALES}, "a.weight"),
        ({"a.weight": FP8.astype(ml_dtypes.float8_e5m2), "a.weight_scale": SCALES}, "a.weight"),
        ({"a.weight": FP8, "a.weight_scale_inv": SCALES.T}, "a.weight"),
        ({"a.weight": FP8, "a.weight_scale": SCALES, "a.weight_zero_point": SCALES}, "a.weight_z"),
        ({"a.weight": FP4.view("i1"), "a.weight_scale": SCALES}, "a.weight"),
        ({"a.weight_packed": FP4, "a.weight_scale": NV_SCALES}, "a.weight_packed"),
        ({"a.weight": make_normal(2, 2), "a.weight_scale_inv": SCALES}, "a.weight_scale_inv"),
        ({"a.weight_packed": FP4.view("i4"), "a.weight_scale": ROW_SCALES[:6]}, "a.weight_packed"),
        ({"a.qweight": FP4.view("i4"), "a.scales": SCALES}, "a.qweight"),
        ({"a_blocks": FP4.reshape(6, 2, 16)}, "a_blocks"),
        ({"a": make_normal(6, 64), "a_packed": FP4, "a_scale": EXPONENTS}, "a"),
    ],
)
def test_incomplete_weight_error_names_tensor(tmp_path, tensors, invalid_name):
    source = save_file(tmp_path / "in", tensors | {"b.weight": make_normal(32, 32)})
    for command in [["dequantize"], ["quantize", "--format", "mxfp4"]]:
        assert f'tensor "{invalid_name}' in get_error(*command, source, tmp_path / "out")
    listing = run_narrowcast("inspect", source)
    assert listing.returncode == 1 and "UNREADABLE" in listing.stdout
    assert list(tmp_path.iterdir()) == [source]


@pytest.mark.parametrize(
    "quantization, cause",
    [
        ({"quant_method": "awq"}, '"awq"'),
        ({"quant_method": "compressed-tensors", "transform_config": {"a": 1}}, "rotated"),
    ],
)
def test_inspect_rejects_unsupported_quantization(tmp_path, quantization, cause):
    config = {"text_config": {"quantization_config": quantization}}
    assert cause in get_error("inspect", save_directory(tmp_path / "in", make_llama(), config))


def test_output_is_independent_of_padding_order_shards_and_symlinks(tmp_path):
    edge_cases = {
        "step": np.array(3),
        "byte": np.ones(1, "u1"),
        "model.layers.0.a.weight": make_normal(0, 32),
    }
    tensors = make_llama() | edge_cases
    get_report(
        "quantize", save_directory(tmp_path / "clean", tensors), tmp_path / "a", "--format=nvfp4"
    )
    expected = load_tensors(tmp_path / "a")
    assert_identical({name: expected[name] for name in edge_cases}, edge_cases)

    reordered = save_directory(tmp_path / "reordered", {})
    save_file(reordered / "model.safetensors", dict(reversed(tensors.items())), padding=3)
    blobs, cache = save_directory(tmp_path / "blobs", tensors, shards=5), tmp_path / "snapshots/1"
    (blobs / "tokenizer.json").write_text("{}")
    cache.mkdir(parents=True)
    for i, file in enumerate(list(blobs.iterdir())):
        (cache / file.name).symlink_to(f"../../blobs/{file.rename(blobs / str(i)).name}")
    no_index = save_directory(tmp_path / "no index", tensors, shards=2)
    (no_index / INDEX_NAME).unlink()
    for source in [reordered, no_index, cache]:
        get_report("quantize", source, tmp_path / "b", "--format=nvfp4", "--force")
        assert_identical(load_tensors(tmp_path / "b"), expected)
    assert (tmp_path / "b/tokenizer.json").read_text() == "{}"
    assert not any(file.is_symlink() for file in (tmp_path / "b").iterdir())


def test_output_is_independent_of_json_encoding(tmp_path):
    config = {
        "name": "é 😀 NaN",
        "eps": 1e-5,
        "theta": 1e4,
        "limit": [0.0, float("inf")],
        "x": None,
    }
    source = save_directory(tmp_path / "in", make_llama(layers=1), config, shards=2)
    files = {name: json.loads((source / name).read_text()) for name in ["config.json", INDEX_NAME]}
    get_report("quantize", source, tmp_path / "clean", "--format=mxfp4")
    output_config = read_config(tmp_path / "clean")
    del output_config["quantization_config"]
    assert repr(sorted(output_config.items())) == repr(sorted(config.items()))
    for encoding, newline, style in [
        ("utf-8", "\r\n", {"indent": "\t", "sort_keys": True}),
        ("utf-8-sig", "\n", {"separators": (",", ":")}),
        ("utf-16", "\r\n", {"indent": 4}),
        ("utf-16-be", "\r", {"indent": 1}),
    ]:
        for name, value in files.items():
            text = "\n" + json.dumps(value, ensure_ascii=False, **style) + "\n\n"
            (source / name).write_text(text, encoding, newline=newline)
        get_report("quantize", source, tmp_path / "out", "--format=mxfp4", "--force")
        assert read_files(tmp_path / "out") == read_files(tmp_path / "clean")


@pytest.mark.parametrize(
    "name, corrupt, cause",
    [
        ("model-00002-of-00002.safetensors", lambda data: data[:-9], "truncated"),
        ("model-00002-of-00002.safetensors", lambda data: pickle.dumps([1] * 9), "pickle"),
        ("model-00002-of-00002.safetensors", lambda data: b"version https://git-lfs.x/", "Git LFS"),
        (INDEX_NAME, lambda data: b"version https://git-lfs.x/", "Git LFS"),
        (INDEX_NAME, lambda data: data[:-9], "truncated"),
        (INDEX_NAME, lambda data: data.replace(b"lm_head", b"other"), '"other.weight"'),
        (
            INDEX_NAME,
            lambda data: data.replace(b"model-00002", b"../in/model-00002"),
            "outside the directory",
        ),
        (
            INDEX_NAME,
            lambda data: data.replace(b"model-00002", b"/model-00002"),
            "outside the directory",
        ),
        (INDEX_NAME, lambda data: data.replace(b"model-00002", b"missing"), "No such file"),
        ("config.json", lambda data: b"{\n\n,}", "line 3"),
        ("config.json", lambda data: b'{"a":' + b"[" * 10**6, "nesting depth"),
    ],
)
def test_corrupt_file_error_names_path_and_cause(tmp_path, name, corrupt, cause):
    source = save_directory(tmp_path / "in", make_llama(layers=1), shards=2)
    (source / name).write_bytes(corrupt((source / name).read_bytes()))
    message = get_error("quantize", source, tmp_path / "out", "--format=mxfp4")
    assert cause in message and str(source) in message
    assert list(tmp_path.iterdir()) == [source]


def test_inspect_diagnoses_incomplete_directory(tmp_path):
    source = save_directory(tmp_path / "in", make_llama(layers=1), shards=2)
    assert "specify its parent directory" in get_error("inspect", source / INDEX_NAME)
    assert "hf download" in get_error("inspect", "owner/model", cwd=tmp_path)
    (source / INDEX_NAME).unlink()
    (source / "model-00001-of-00002.safetensors").unlink()
    assert "only 1 of its 2 shards" in get_error("inspect", source)
    (source / "model-00002-of-00002.safetensors").unlink()
    (source / "pytorch_model.bin").write_bytes(pickle.dumps([1] * 9))
    assert "pickle" in get_error("inspect", source)
    assert "pickle" in get_error("inspect", source / "pytorch_model.bin")


def test_version_is_written_and_newer_version_is_rejected(tmp_path):
    source = save_file(tmp_path / "in", {"w": make_normal(4, 32)}, {"author": "a"})
    get_report("quantize", source, tmp_path / "q", "--format=mxfp4")
    get_report("dequantize", tmp_path / "q", tmp_path / "d")
    dry_run = get_report("quantize", source, "x", "--format=mxfp4", "--dry-run")
    dense_metadata = {"author": "a", "format": "pt", "narrowcast.version": "1"}
    assert read_header(tmp_path / "d")[0]["__metadata__"] == dense_metadata
    assert read_header(tmp_path / "q")[0]["__metadata__"] == dense_metadata | {
        "narrowcast.format": "fp4_planar",
        "narrowcast.block": "1x32",
        "narrowcast.rule": dry_run["converted"][0]["rule"],
    }
    save_file(source, {"w": make_normal(4, 32)}, {"narrowcast.version": "2"})
    assert "use a newer narrowcast" in get_error("inspect", source)


def test_inspect_lists_weights_and_escapes_names(tmp_path):
    tensors = {"a.weight": FP8, "a.weight_scale_inv": SCALES, "\x1b[2J": make_normal(3)}
    source = save_file(tmp_path / "in", tensors)
    listing = get_report("inspect", source)
    assert [(t["name"], t["format"], t["shape"], t["bytes"]) for t in listing["tensors"]] == [
        ("\x1b[2J", "bf16", [3], 6),
        ("a.weight", "block_fp8_f32", [200, 300], 60024),
    ]
    outputs = [
        run_narrowcast("inspect", source).stdout,
        run_narrowcast("dequantize", source, tmp_path / "out").stdout,
    ]
    assert all("\x1b" not in text and r"\x1b[2J" in text for text in outputs)
