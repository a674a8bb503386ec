"""The files other than shards that a conversion copies, omits or generates."""

import json
import os

import pytest
from checkpoints import (
    BF16,
    get_error,
    get_report,
    load_tensors,
    make_llama,
    make_normal,
    read_files,
    run_narrowcast,
    save_directory,
    save_file,
)

FORMAT_FLAG = "--format=nvfp4"
SECRET = b'{"token": "not for publication"}'


def write_file(path, contents):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(contents)
    return path


@pytest.fixture
def source(tmp_path):
    return save_directory(tmp_path / "in", make_llama(layers=1))


def test_links_are_followed_only_to_visible_files_of_input(source, tmp_path):
    write_file(source / "data/vocab.txt", b"vocab")
    write_file(source / ".git/annex/objects/key", b"annexed")
    write_file(source / ".git/config", SECRET)
    write_file(tmp_path / "in-private/key", SECRET)
    write_file(tmp_path / "blobs/key", SECRET)
    links = {
        "vocab.txt": "data/vocab.txt",
        "annexed.txt": ".git/annex/objects/key",
        "absolute.txt": tmp_path / "in-private/key",
        "data/relative.txt": "../../blobs/key",
        "chained.txt": "absolute.txt",
        "history.txt": ".git/config",
    }
    for name, target in links.items():
        (source / name).symlink_to(target)
    (tmp_path / "link").symlink_to("in")
    report = get_report("quantize", tmp_path / "link", tmp_path / "out", FORMAT_FLAG)
    assert report["copied_files"] == ["annexed.txt", "data/vocab.txt", "vocab.txt"]
    outside = ["absolute.txt", "data/relative.txt", "chained.txt"]
    assert report["omitted_files"] == {
        ".git": "hidden",
        "history.txt": "a link to a hidden file",
        **dict.fromkeys(outside, "a link to a file outside the input"),
    }
    assert SECRET not in read_files(tmp_path / "out").values()

    text = run_narrowcast("quantize", source, tmp_path / "out2", FORMAT_FLAG).stdout
    assert 'Copied: "data/vocab.txt"' in text
    assert 'a link to a file outside the input: "chained.txt"' in text


def test_links_are_followed_into_own_hugging_face_cache(tmp_path):
    hub = tmp_path / "hub"
    (hub / "models--a--b/snapshots/revision").mkdir(parents=True)
    source = save_directory(hub / "models--a--b/snapshots/revision/model", make_llama(layers=1))
    write_file(hub / "models--a--b/blobs/1", b"own")
    (hub / "models--a--b/blobs/2").symlink_to(write_file(hub / "blobs/ab/2", b"shared"))
    (source / "own.txt").symlink_to("../../../blobs/1")
    (source / "shared.txt").symlink_to("../../../blobs/2")
    (source / "other.txt").symlink_to(write_file(hub / "models--c--d/blobs/3", SECRET))
    (source / "token.txt").symlink_to(write_file(tmp_path / "token", SECRET))
    report = get_report("quantize", source, tmp_path / "out", FORMAT_FLAG)
    assert report["copied_files"] == ["own.txt", "shared.txt"]
    assert sorted(report["omitted_files"]) == ["other.txt", "token.txt"]


def test_external_config_link_must_be_model_config(source, tmp_path):
    target = (source / "config.json").rename(tmp_path / "config.json")
    (source / "config.json").symlink_to(target)
    report = get_report("quantize", source, tmp_path / "out", FORMAT_FLAG)
    assert any(str(target) in note for note in report["notes"])
    target.write_bytes(SECRET)
    assert "no model_type" in get_error("quantize", source, tmp_path / "out2", FORMAT_FLAG)
    assert not (tmp_path / "out2").exists()


@pytest.mark.parametrize(
    "config, flags, expected",
    [
        ({"torch_dtype": "float16"}, [], "f2"),
        ({"text_config": {"dtype": "float32"}}, [], "f4"),
        ({}, [], BF16),
        ({"dtype": "float16"}, ["--dtype=f32"], "f4"),
    ],
)
def test_dequantize_defaults_to_config_dtype(tmp_path, config, flags, expected):
    config = {"model_type": "llama"} | config
    source = save_directory(tmp_path / "in", make_llama(layers=1), config)
    get_report("quantize", source, tmp_path / "quantized", FORMAT_FLAG)
    get_report("dequantize", tmp_path / "quantized", tmp_path / "out", *flags)
    assert load_tensors(tmp_path / "out")["model.layers.0.mlp.up_proj.weight"].dtype == expected


def test_quantization_entries_are_removed_from_side_files(source, tmp_path):
    get_report("quantize", source, tmp_path / "quantized", FORMAT_FLAG)
    stale = b'{"dim": 128, "quantization": {"qformat_weight": "fp8_e4m3"}}'
    unchanged = {
        "tokenizer_config.json": b'{"b": 1,  "a": 2}',
        "broken_config.json": b"{",
        "speech/params.json": stale,  # Describes the weights of its own directory.
    }
    for name, contents in (unchanged | {"params.json": stale}).items():
        write_file(tmp_path / "quantized" / name, contents)
    report = get_report("dequantize", tmp_path / "quantized", tmp_path / "out")
    files = read_files(tmp_path / "out")
    assert json.loads(files["params.json"]) == {"dim": 128}
    assert {name: files[name] for name in unchanged} == unchanged
    assert any('"params.json"' in note for note in report["notes"])


def test_rejects_output_file_named_as_json(source, tmp_path):
    error = get_error("quantize", source / "model.safetensors", tmp_path / "a.json", FORMAT_FLAG)
    assert "*.safetensors" in error


def test_rejects_shard_name_that_index_cannot_hold(source, tmp_path):
    (source / "model.safetensors").rename(source / os.fsdecode(b"\xff.safetensors"))
    save_file(source / "b.safetensors", {"bias": make_normal(4)})
    assert "not UTF-8" in get_error("quantize", source, tmp_path / "out", FORMAT_FLAG)


def test_rejects_config_that_formats_past_reader_limit(source, tmp_path):
    nested = [0] * 400_000  # Each element is indented by 180 spaces in the output.
    for _ in range(88):
        nested = [nested]
    nested = json.dumps({"model_type": "llama", "nested": nested})
    (source / "config.json").write_text(nested)
    assert "could not be read back" in get_error("quantize", source, tmp_path / "out", FORMAT_FLAG)
