"""How `--target` and the table of architectures decide the output, the refusals and the report."""

import json

import pytest
from checkpoints import (
    assert_identical,
    get_error,
    get_formats,
    get_names,
    get_report,
    load_tensors,
    make_llama,
    make_matrices,
    make_moe,
    quantize_model,
    read_config,
    read_dequantized,
    run_narrowcast,
    save_directory,
    stack_experts,
)

QWEN3_MOE = {"model_type": "qwen3_moe"}
EXPERT = "model.layers.0.mlp.experts.0.up_proj.weight"
STACK_TENSORS = {
    "experts.gate_up_proj": ["experts.{}.gate_proj.weight", "experts.{}.up_proj.weight"],
    "experts.down_proj": ["experts.{}.down_proj.weight"],
}


def write_table(tmp_path, **sections):
    """Returns the flag for a table of architectures that has only `sections`."""
    (tmp_path / "table.json").write_text(json.dumps(sections))
    return f"--architectures={tmp_path / 'table.json'}"


def make_limit(loader, outcome, **conditions):
    return {"loaders": [loader], "outcome": outcome, "reason": "has a defect", **conditions}


def read_quantization(tmp_path):
    return read_config(tmp_path / "out")["quantization_config"]


@pytest.mark.parametrize(
    "targets, format, failing_loader, remedy",
    [
        ([], "fp4_planar", "sglang", "--target sglang"),
        (["transformers", "vllm"], "fp4_planar", "sglang", "--target sglang"),
        (["vllm"], "nvfp4", "transformers", "--target transformers"),
        (["vllm", "sglang"], "nvfp4", "transformers", "--target transformers"),
    ],
)
def test_target_decides_format_of_nvfp4_experts(tmp_path, targets, format, failing_loader, remedy):
    flags = [f"--target={target}" for target in targets]
    report = quantize_model(tmp_path, make_moe(), "nvfp4", *flags, config=QWEN3_MOE)
    assert get_formats(report["converted"])[EXPERT] == format
    remedies = {k: v["remedy"] for k, v in report["loaders"].items() if v["outcome"] != "loads"}
    assert remedies == {failing_loader: remedy}


def test_refusal_names_flags_that_work(tmp_path):
    source = save_directory(tmp_path / "in", make_moe(), QWEN3_MOE)
    arguments = "quantize", source, tmp_path / "out", "--target=sglang"
    error = get_error(*arguments, "--format=mxfp4")
    assert "sglang" in error and "--format nvfp4" in error
    assert list(tmp_path.iterdir()) == [source]
    get_report(*arguments, "--format=nvfp4")


@pytest.mark.parametrize(
    "format, flags, strategy, scale_shape",
    [
        ("mxfp8", ["--target=vllm"], "group", (192, 6)),
        ("block_fp8", ["--target=vllm"], "channel", (192, 1)),
        ("block_fp8", ["--block=1xall"], "channel", (192, 1)),
    ],
)
def test_fp8_is_written_as_compressed_tensors(tmp_path, format, flags, strategy, scale_shape):
    report = quantize_model(tmp_path, make_llama(hidden=192), format, *flags)
    assert report["loaders"]["vllm"]["outcome"] == "loads"
    (group,) = read_quantization(tmp_path)["config_groups"].values()
    assert (group["weights"]["strategy"], group["input_activations"]["dynamic"]) == (strategy, True)
    name = "model.layers.0.self_attn.q_proj.weight"
    assert load_tensors(tmp_path / "out")[f"{name}_scale"].shape == scale_shape

    block = "--block=1xall" if strategy == "channel" else "--block=1x32"
    shard = tmp_path / "in" / "model.safetensors"
    get_report(
        "quantize", shard, tmp_path / "file", f"--format={format}", block, "--include=*_proj"
    )
    assert_identical(read_dequantized(tmp_path / "out"), read_dequantized(tmp_path / "file"))


def test_report_says_where_output_loads(tmp_path):
    table = write_table(
        tmp_path,
        loaders={
            "transformers": {"version": "1", "verified": ["llama"]},
            "vllm": {"version": "2"},
            "sglang": {"version": "3"},
        },
        limits=[make_limit("sglang", "misreads", methods=["fp8"])],
    )
    source = save_directory(tmp_path / "in", make_llama())
    lines = run_narrowcast("quantize", source, tmp_path / "out", "--format=fp8", table).stdout
    assert "transformers 1: loads the output." in lines
    assert "vllm 2: unverified for this model type" in lines
    assert (
        "sglang 3: MISREADS the output, because it has a defect. For it, pass --target sglang."
        in lines
    )


@pytest.mark.parametrize(
    "limit, is_refused",
    [
        (make_limit("transformers", "fails"), True),
        (make_limit("vllm", "misreads"), True),
        (make_limit("vllm", "fails"), False),
        (make_limit("sglang", "misreads"), False),
        (make_limit("transformers", "fails", model_types=["!llama"]), False),
        (make_limit("transformers", "fails", formats=["*fp8*"]), False),
        (make_limit("transformers", "fails", unless_multiple_of=[128, 128]), False),
        (make_limit("transformers", "fails", unless_multiple_of=[256, 1]), True),
    ],
)
def test_default_targets_are_transformers_and_silent_errors_of_vllm(tmp_path, limit, is_refused):
    config = {"model_type": "llava", "text_config": {"model_type": "llama"}}
    source = save_directory(tmp_path / "in", make_llama(), config)
    table = write_table(tmp_path, limits=[limit])
    result = run_narrowcast("quantize", source, tmp_path / "out", "--format=nvfp4", table)
    assert result.returncode == is_refused and (tmp_path / "out").exists() != is_refused
    assert ("has a defect" in result.stderr) == is_refused


def test_limit_keeps_fused_group_dense_only_for_its_loader(tmp_path):
    limit = make_limit("sglang", "fails", modules=["q_proj"], keep_dense=True)
    table = write_table(tmp_path, limits=[limit])
    default = quantize_model(tmp_path, make_llama(layers=1), "nvfp4", table)
    flags = "--format=nvfp4", "--target=sglang", table
    targeted = get_report("quantize", tmp_path / "in", tmp_path / "sglang", *flags)
    assert get_names(default["converted"]) - get_names(targeted["converted"]) == {
        f"model.layers.0.self_attn.{leaf}_proj.weight" for leaf in "qkv"
    }


def test_table_adds_fused_groups_renames_and_config_entries(tmp_path):
    patch = {"formats": ["nvfp4"], "ignore": ["guard"], "config": {"a": 1}, "group": {"b": 2}}
    table = write_table(
        tmp_path,
        fused_layers=[{"leaves": ["left", "right"]}],
        renames=[{"from": "moe.gate", "to": "mlp.router"}],
        config_patches=[
            patch | {"model_config": {"c": 3}},
            {"formats": ["mxfp8"], "ignore": ["x"]},
        ],
    )
    names = [f"layers.0.{leaf}" for leaf in ("left", "right", "moe.gate")]
    quantize_model(tmp_path, make_matrices(dict.fromkeys(names, (32, 32))), "nvfp4", table)
    stored, quantization = load_tensors(tmp_path / "out"), read_quantization(tmp_path)
    assert len({stored[f"{name}.weight_global_scale"].item() for name in names[:2]}) == 1
    assert {"layers.0.moe.gate", "layers.0.mlp.router", "guard"} <= set(quantization["ignore"])
    assert "x" not in quantization["ignore"]
    assert (quantization["a"], quantization["config_groups"]["group_0"]["b"]) == (1, 2)
    assert read_config(tmp_path / "out")["c"] == 3


@pytest.mark.parametrize(
    "sections, cause",
    [
        ({"limit": []}, 'unknown key "limit"'),
        ({"limits": [make_limit("vllm", "fails", module=["x"])]}, 'unknown key "module"'),
        ({"limits": [make_limit("vllm", "crashes")]}, "fails, misreads"),
        ({"limits": [make_limit("vllm", "fails", traits=["odd"])]}, "partial_blocks"),
        ({"limits": [make_limit("vllm", "fails", unless_multiple_of=[1, 0])]}, "positive"),
        ({"limits": 3}, "must be array"),
        ({"expert_stacks": [{"tensors": {"w": []}}]}, "experts.{}."),
    ],
)
def test_malformed_table_is_rejected(tmp_path, sections, cause):
    source = save_directory(tmp_path / "in", make_llama(layers=1))
    table = write_table(tmp_path, **sections)
    assert cause in get_error("quantize", source, tmp_path / "out", "--format=fp8", table)


@pytest.mark.parametrize("flags", [[], ["--exclude=lm_head"]])
def test_mostly_dense_output_is_refused_unless_included(tmp_path, flags):
    source = save_directory(tmp_path / "in", stack_experts(make_moe()), {"model_type": "unlisted"})
    arguments = "quantize", source, tmp_path / "out", "--format=nvfp4", *flags
    error = get_error(*arguments)
    assert "82% of the layers' weights would stay dense" in error and "--include '*'" in error
    assert not (tmp_path / "out").exists()
    report = get_report(*arguments, "--include=*")
    assert not any(support["verified"] for support in report["loaders"].values())


def test_exclusions_do_not_count_as_mostly_dense(tmp_path):
    report = quantize_model(
        tmp_path, make_llama(), "nvfp4", "--exclude=up_proj", "--exclude=q_proj"
    )
    assert len(report["converted"]) == 4


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("format", ["nvfp4", "fp8"])
def test_stack_in_either_orientation_is_split_as_separate_experts(tmp_path, format, transposed):
    separate = make_moe()
    table = write_table(tmp_path, expert_stacks=[{"tensors": STACK_TENSORS}])
    report = quantize_model(tmp_path, stack_experts(separate, transposed), format, table)
    source = save_directory(tmp_path / "separate", separate)
    get_report("quantize", source, tmp_path / "expected", f"--format={format}", table)
    assert_identical(load_tensors(tmp_path / "out"), load_tensors(tmp_path / "expected"))
    (row,) = (row for row in report["converted"] if row["name"] == EXPERT.replace("s.0.u", "s.1.u"))
    assert row["source"] == "model.layers.0.mlp.experts.gate_up_proj"
    assert (row["expert"], row["first_row"], row["transposed"]) == (1, 384, transposed)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("flags", [[], ["--exclude=layers.0"]])
def test_dequantize_merges_experts_that_loaders_need_stacked(tmp_path, transposed, flags):
    quantize_model(tmp_path, make_moe(expert_count=11), "mxfp4", write_table(tmp_path), *flags)
    separate = read_dequantized(tmp_path / "out")
    layout = {"tensors": STACK_TENSORS, "merge": True, "transposed": transposed}
    table = write_table(tmp_path, expert_stacks=[layout])
    get_report("dequantize", tmp_path / "out", tmp_path / "merged", table)
    assert_identical(load_tensors(tmp_path / "merged"), stack_experts(separate, transposed))


@pytest.mark.parametrize("transposed", [False, True])
def test_merged_dense_expert_with_nan_is_refused_and_with_inf_is_reported(tmp_path, transposed):
    tensors = make_moe()
    tensors[EXPERT][2, 5] = float("inf")
    quantize_model(tmp_path, tensors, "mxfp4", write_table(tmp_path), "--exclude=layers.0")
    layout = {"tensors": STACK_TENSORS, "merge": True, "transposed": transposed}
    table = write_table(tmp_path, expert_stacks=[layout])
    notes = get_report("dequantize", tmp_path / "out", tmp_path / "merged", table)["notes"]
    assert any("layers.0.mlp.experts.gate_up_proj" in n and "1 infinite" in n for n in notes)

    (shard,) = (tmp_path / "out").glob("*.safetensors")
    original = tensors[EXPERT].tobytes()
    tensors[EXPERT][2, 5] = float("nan")
    shard.write_bytes(shard.read_bytes().replace(original, tensors[EXPERT].tobytes()))
    message = get_error("dequantize", tmp_path / "out", tmp_path / "refused", table)
    assert EXPERT in message and f"NaN at element {2 * 128 + 5}" in message
    assert not (tmp_path / "refused").exists()


@pytest.mark.parametrize("model_type", ["llama4_text", "qwen3_vl_moe", "gemma4_text"])
def test_vllm_target_converts_stacked_experts(tmp_path, model_type):
    tensors = stack_experts(make_moe(), transposed=model_type != "gemma4_text")
    config = {"model_type": model_type}
    report = quantize_model(tmp_path, tensors, "nvfp4", "--target=vllm", config=config)
    assert get_formats(report["converted"])[EXPERT] == "nvfp4"
    shapes = {name: tensor.shape for name, tensor in read_dequantized(tmp_path / "out").items()}
    assert shapes == {name: tensor.shape for name, tensor in tensors.items()}
