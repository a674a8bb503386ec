"""`from_pretrained` and `rebind`, on checkpoints that a server has in its --weights."""

import copy
import json
import runpy
import shutil
import signal
import sys
import time
from pathlib import Path

import grpc
import pytest
import torch
from safetensors.torch import load_file, save_file
from tiny_models import (
    TOKEN_IDS,
    assert_same_logits,
    make_model,
    save_tokenizer,
    write_quantized_model,
)
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModel

import narrowcast as nc
from narrowcast.torch import from_pretrained, offload, rebind


class ShapeRecorder(TorchDispatchMode):
    """Records the shape of each tensor with storage that an operator returns."""

    def __init__(self):
        super().__init__()
        self.shapes = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and not result.is_meta:
            self.shapes.add(tuple(result.shape))
        return result


@pytest.fixture(scope="module")
def mixtral(tmp_path_factory):
    model = make_model("mixtral", vocab_size=72)
    model.generation_config.max_new_tokens = 3
    return write_quantized_model(model, tmp_path_factory.mktemp("mixtral"), "block_fp8")


def reload_weights(server):
    def get_reload_count():
        with nc.connect(server.address) as client:
            return client.info.reload_count

    previous_count, deadline = get_reload_count(), time.monotonic() + 30
    server.process.send_signal(signal.SIGHUP)
    while get_reload_count() == previous_count:
        assert time.monotonic() < deadline


def test_from_pretrained_never_creates_served_weights(mixtral, start_server, caplog):
    directory, local = mixtral
    with nc.connect(start_server("--weights", directory).address) as client:
        with ShapeRecorder() as recorder:
            model = from_pretrained(directory, client, dtype=torch.bfloat16)
        assert (72, 64) in recorder.shapes  # The embedding.
        assert not recorder.shapes & {(96, 64), (64, 96), (4, 192, 64), (4, 64, 96)}
        assert model.dtype == torch.bfloat16 and not model.training
        assert model.generate(TOKEN_IDS[:1]).shape == (1, 15)
    assert not hasattr(model.config, "quantization_config") and not caplog.records


def test_from_pretrained_with_prefix_and_exclude_saves_dense_model(mixtral, start_server, tmp_path):
    directory, local = mixtral
    with nc.connect(start_server("--weights", f"a/={directory}").address) as client:
        with pytest.raises(nc.Error, match="quantized tensor .* --weights "):
            from_pretrained(directory, client)
        model = from_pretrained(directory, client, prefix="a/", exclude="layers.0")
        assert model.offloaded.skipped["model.layers.0.mlp.experts"] == "excluded"
        assert_same_logits(model, local)
        model.save_pretrained(tmp_path)
        backbone = from_pretrained(directory, client, prefix="a/", model_class=AutoModel)
        with torch.no_grad():
            actual, expected = (m(TOKEN_IDS).last_hidden_state for m in (backbone, local.model))
        torch.testing.assert_close(actual, expected, rtol=0, atol=1e-3)
    saved, dense = (load_file(d / "model.safetensors") for d in (tmp_path, directory / "../dense"))
    torch.testing.assert_close(saved, dense)


def test_from_pretrained_rejects_incomplete_or_mismatched_checkpoint(
    mixtral, start_server, tmp_path
):
    directory, _ = mixtral
    config = json.loads((directory / "config.json").read_text())
    tensors = load_file(directory / "model.safetensors")
    with nc.connect(start_server("--weights", directory).address) as client:
        for changes, removed_name, message in [
            ({}, "model.norm.weight", "needs model.norm.weight"),
            ({"intermediate_size": 128}, None, r"w1.weight has the shape \(4, 96, 64\)"),
        ]:
            (tmp_path / "config.json").write_text(json.dumps(config | changes))
            remaining = {name: tensor for name, tensor in tensors.items() if name != removed_name}
            save_file(remaining, tmp_path / "model.safetensors")
            with pytest.raises(nc.Error, match=message):
                from_pretrained(tmp_path, client)


def test_from_pretrained_dequantizes_unsupported_experts_only_if_excluded(mixtral, start_server):
    directory, _ = mixtral
    with nc.connect(start_server("--weights", directory).address) as client:
        with pytest.raises(nc.Error, match="matches no formula.* pass exclude='experts'"):
            from_pretrained(directory, client, hidden_act="relu")
        model = from_pretrained(directory, client, hidden_act="relu", exclude="experts")
    assert model.model.layers[0].mlp.experts.down_proj.std() > 0.1


@pytest.mark.parametrize(
    "model_type, formats",
    [("deepseek_v3", ["nvfp4", "block_fp8"]), ("gpt_oss", ["fp4_planar", "fp4_planar"])],
)
def test_rebind_switches_served_and_local_weights(model_type, formats, start_server, tmp_path):
    directory, first = write_quantized_model(make_model(model_type), tmp_path, formats[0])
    server = start_server("--weights", directory)
    with nc.connect(server.address) as client:
        model = from_pretrained(directory, client)
        clone = copy.deepcopy(model)
        _, second = write_quantized_model(make_model(model_type, seed=1), tmp_path, formats[1])
        reload_weights(server)
        assert_same_logits(model, first)
        rebind(model)
        assert_same_logits(model, second)
        assert_same_logits(clone, first)


def test_changed_files_are_rejected_until_reload(mixtral, start_server, tmp_path):
    directory, first = write_quantized_model(make_model("llama"), tmp_path, "nvfp4")
    server = start_server("--weights", f"a/={directory}", "--weights", f"b/={mixtral[0]}")
    with nc.connect(server.address) as client:
        model = from_pretrained(directory, client, prefix="a/")
        assert len(model.offloaded.fused) == 2
        _, second = write_quantized_model(make_model("llama", seed=1), tmp_path, "nvfp4")
        for bind in lambda: rebind(model), lambda: from_pretrained(directory, client, prefix="a/"):
            with pytest.raises(nc.Error, match=r"'a/' have changed.* SIGHUP") as raised:
                bind()
            assert raised.value.code == grpc.StatusCode.FAILED_PRECONDITION
        assert_same_logits(model, first)
        rebind(from_pretrained(mixtral[0], client, prefix="b/"))
        reload_weights(server)
        rebind(model)
        assert_same_logits(model, second)


@pytest.mark.parametrize("function_name", ["rebind", "from_pretrained"])
@pytest.mark.parametrize("should_reload", [False, True])
def test_update_between_fetches_is_rejected(
    function_name, should_reload, mixtral, start_server, tmp_path, monkeypatch
):
    directory = shutil.copytree(mixtral[0], tmp_path / "quantized")
    server = start_server("--weights", directory)
    with nc.connect(server.address) as client:
        model, fetch_bank = from_pretrained(directory, client, spread=True), client.bank

        def fetch_bank_and_update(*args, **kwargs):
            monkeypatch.undo()
            bank = fetch_bank(*args, **kwargs)
            replacement = shutil.copy(directory / "model.safetensors", tmp_path)
            Path(replacement).replace(directory / "model.safetensors")
            if should_reload:
                reload_weights(server)
            return bank

        monkeypatch.setattr(client, "bank", fetch_bank_and_update)
        previous_bank = model.model.layers[0].self_attn.q_proj.bank
        cause = "from 0 to 1" if should_reload else "have changed"
        with pytest.raises(nc.Error, match=f"{cause}.* call {function_name} again") as raised:
            rebind(model) if function_name == "rebind" else from_pretrained(directory, client)
        assert raised.value.code == grpc.StatusCode.FAILED_PRECONDITION
        assert model.model.layers[0].self_attn.q_proj.bank is previous_bank


@pytest.mark.slow
def test_failed_rebind_changes_nothing(client, start_server, tmp_path):
    directory, first = write_quantized_model(make_model("llama"), tmp_path, "nvfp4")
    server, model = start_server("--weights", directory), make_model("llama")
    with nc.connect(server.address) as served_client:
        offload(model, served_client)
        for options, message in [
            ({"intermediate_size": 128}, "up_proj.weight has the shape"),
            ({"vocab_size": 80}, "embed_tokens.weight has the shape"),
        ]:
            write_quantized_model(make_model("llama", seed=1, **options), tmp_path, "nvfp4")
            reload_weights(server)
            with pytest.raises(nc.Error, match=message):
                rebind(model, directory)
            assert_same_logits(model, first)
    offload(uploaded := make_model("llama"), client, "nvfp4")
    with pytest.raises(nc.Error, match="uses no tensor of a server's --weights"):
        rebind(uploaded)


def test_serve_moe_example_prints_text(mixtral, start_server, monkeypatch, capsys):
    directory, _ = mixtral
    save_tokenizer(directory)
    flags = [f"--server={start_server('--weights', directory).address}", "--tokens=6"]
    monkeypatch.setattr(sys, "argv", ["serve_moe.py", str(directory), "w7 w8", *flags])
    runpy.run_path(Path(__file__).parents[2] / "examples/serve_moe.py")
    summary, text = capsys.readouterr().out.splitlines()
    assert summary.startswith("10 modules are on the server") and len(text.split()) >= 3


def test_spread_gives_each_layer_one_affinity(mixtral, start_server):
    with nc.connect(start_server("--weights", mixtral[0]).address) as client:
        for spread, expected_count in (False, 1), (True, 2):
            affinities = []
            for layer in from_pretrained(mixtral[0], client, spread=spread).model.layers:
                banks = layer.self_attn.q_proj.bank, *layer.mlp.experts.banks.values()
                affinities.append({bank.affinity for bank in banks})
            assert all(len(layer_affinities) == 1 for layer_affinities in affinities)
            assert len(set.union(*affinities)) == expected_count
