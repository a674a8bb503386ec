"""`--precomputed`: codes and scales that another program computed for the dry run's plan."""

import numpy as np
import pytest
from checkpoints import (
    assert_identical,
    get_error,
    get_report,
    load_tensors,
    make_llama,
    read_config,
    read_dequantized,
    read_files,
    save_directory,
    save_file,
)

Q_PROJ = "model.layers.0.self_attn.q_proj.weight"
DOWN_PROJ = "model.layers.0.mlp.down_proj.weight"
FLAGS = "--format=nvfp4", "--override=down_proj=fp8", "--override=o_proj=mxfp4"


class Job:
    """Plans a conversion, and quantizes other values than the input's for each of its weights."""

    def __init__(self, client, tmp_path, *flags):
        tensors = make_llama(layers=1)
        self.source = save_directory(tmp_path / "in", tensors, shards=2)
        self.output, self.directory, self.flags = tmp_path / "out", tmp_path / "planes", flags
        self.directory.mkdir()
        self.planes, self.values = {}, tensors
        plan = get_report("quantize", self.source, self.output, *flags, "--dry-run")
        for row in plan["converted"]:
            name, options = row["name"], {"block": tuple(row["block"])}
            if row["format"] == "nvfp4":
                options["global_scale"] = np.array(2**-14, "f4")
                self.planes[f"{name}.global_scale"] = np.array([2**-14], "f4")
                if "--activations" in flags:
                    self.planes[f"{name}.input_global_scale"] = np.array([300], "f4")
            quantized = client.quantize(-tensors[name], row["format"], **options)
            scales = quantized.scales
            self.planes[f"{name}.codes"] = quantized.data.view("u1").copy()
            self.planes[f"{name}.scales"] = scales.view(
                "u1" if scales.itemsize == 1 else "f4"
            ).copy()
            self.values[name] = client.dequantize(quantized, dtype="bf16")

    def save_planes(self):
        """Returns the arguments that write the output."""
        save_file(self.directory / "0.safetensors", self.planes)
        return "quantize", self.source, self.output, *self.flags, "--precomputed", self.directory


def test_precomputed_planes_replace_quantization(client, tmp_path):
    job = Job(client, tmp_path, *FLAGS)
    report = get_report(*job.save_planes())
    assert all(row["precomputed"] for row in report["converted"])
    assert_identical(read_dequantized(job.output), job.values)
    files = read_files(job.output)
    get_report(*job.save_planes(), "--force")
    assert read_files(job.output) == files


def test_weight_without_planes_is_quantized(client, tmp_path):
    job = Job(client, tmp_path, *FLAGS, "--override=down_proj=block_fp8")
    del job.planes[f"{DOWN_PROJ}.codes"], job.planes[f"{DOWN_PROJ}.scales"]
    get_report(*job.save_planes())
    assert_identical(read_dequantized(job.output), job.values | {DOWN_PROJ: -job.values[DOWN_PROJ]})


def test_input_scales_are_written_and_survive_second_pass(client, tmp_path):
    job = Job(client, tmp_path, *FLAGS, "--activations")
    assert "--precomputed" in get_error("quantize", job.source, job.output, *job.flags)
    get_report(*job.save_planes())
    assert_identical(read_dequantized(job.output), job.values)
    get_report("quantize", job.output, tmp_path / "second", "--format=mxfp4", "--include=mlp")
    for directory in job.output, tmp_path / "second":
        assert load_tensors(directory)[Q_PROJ.replace("weight", "input_global_scale")] == [300]
        groups = read_config(directory)["quantization_config"]["config_groups"].values()
        (group,) = (group for group in groups if group["format"] == "nvfp4-pack-quantized")
        assert group["input_activations"] == group["weights"] | {"dynamic": "local"}


@pytest.mark.parametrize(
    "name, change, cause",
    [
        (f"{Q_PROJ}.scales", None, "is missing"),
        (f"{Q_PROJ}.input_global_scale", None, "is missing"),
        (f"{DOWN_PROJ}.codes", None, "has no use for"),
        (f"{Q_PROJ}.codes", lambda codes: codes[1:], "of shape [128, 64]"),
        (f"{DOWN_PROJ}.scales", lambda scales: scales.astype("f2"), "must be F32"),
        (f"{Q_PROJ}.global_scale", lambda scale: 2 * scale, "engines fuse"),
        (f"{Q_PROJ}.input_global_scale", lambda scale: 2 * scale, "engines fuse"),
        (f"{Q_PROJ}.input_global_scale", lambda scale: 0 * scale, "finite and positive"),
        (f"{Q_PROJ}.global_scale", lambda scale: np.nan * scale, "finite and positive"),
        (f"{Q_PROJ}.scales", lambda scales: scales | 0x7F, Q_PROJ),
        (f"{DOWN_PROJ}.codes", lambda codes: codes | 0x7F, DOWN_PROJ),
    ],
)
def test_invalid_planes_are_rejected(client, tmp_path, name, change, cause):
    job = Job(client, tmp_path, *FLAGS, "--activations")
    plane = job.planes.pop(name)
    if change:
        job.planes[name] = change(plane)
    assert cause in get_error(*job.save_planes())
    assert not job.output.exists()
