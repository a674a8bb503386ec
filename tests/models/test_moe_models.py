"""Mixture-of-experts models from transformers, against the same models dequantized locally."""

import copy

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from tiny_models import (
    TOKEN_IDS,
    CallCounter,
    assert_same_logits,
    make_model,
    write_quantized_model,
)
from transformers import AutoModelForCausalLM

import narrowcast as nc
from narrowcast.torch import RemoteExperts, from_pretrained, offload

QUICK_CASES = [
    ("qwen3_moe", "nvfp4"),
    ("mixtral", "block_fp8"),
    ("gpt_oss", "fp4_planar"),
    ("deepseek_v3", "block_fp8_f32"),
    ("llama", "nvfp4"),
]
SLOW_CASES = [
    pytest.param(model_type, format, marks=pytest.mark.slow)
    for model_type in ("qwen3_moe", "mixtral", "deepseek_v3", "llama")
    for format in ("block_fp8", "block_fp8_f32", "mxfp8", "fp4_planar", "nvfp4", "hif8")
    if (model_type, format) not in QUICK_CASES
]


def make_pair(client, model_type, format="nvfp4", **options):
    """Returns an offloaded model, and a local model with its dequantized weights."""
    remote, local = make_model(model_type), make_model(model_type)
    offload(remote, client, format, **options)
    local.load_state_dict(remote.state_dict())
    return remote, local


@pytest.mark.parametrize("model_type, format", QUICK_CASES + SLOW_CASES)
def test_uploaded_and_served_models_match_dequantized_model(
    model_type, format, tmp_path, start_server, monkeypatch
):
    uploaded = make_model(model_type)
    directory, local = write_quantized_model(
        uploaded, tmp_path, format, "--allow-unportable", max_shard_size="200KB"
    )
    assert (directory / "model.safetensors.index.json").exists()
    with nc.connect(start_server("--weights", directory).address) as client:
        served = from_pretrained(directory, client)
        # gpt-oss's convention quantizes only the experts.
        offload(uploaded, client, format, include="experts" if model_type == "gpt_oss" else ())
        counter = CallCounter(client, monkeypatch)
        for model in uploaded, served:
            assert_same_logits(model, local)
            local_names = [name for name, p in model.named_parameters() if p.dim() > 1]
            assert not [name for name in local_names if "experts" in name or "mlp.down" in name]
            assert not any(tensor.is_meta for tensor in (*model.parameters(), *model.buffers()))
            # DeepSeek-V3's second layer also has a shared expert.
            assert counter.count_calls(model, TOKEN_IDS)[1] == 2 + (model_type == "deepseek_v3")
        assert served.offloaded.local.keys() == dict(served.named_parameters()).keys()


@pytest.mark.parametrize("model_type", ["gpt_oss", "llama4_text"])
def test_transposed_experts_match_dequantized_model(client, model_type):
    remote, local = make_pair(client, model_type)
    assert sum(isinstance(module, RemoteExperts) for module in remote.modules()) == 2
    assert_same_logits(remote, local)
    original = make_model(model_type).state_dict()
    for name, weight in local.state_dict().items():
        assert (weight - original[name]).norm() <= 0.15 * weight.norm(), name


def test_include_experts_lists_every_parameter_that_stays(client):
    model = make_model("deepseek_v3")
    report = offload(model, client, "nvfp4", include="experts")
    assert (report.moved, report.fused) == (["model.layers.1.mlp.experts"], [])
    assert report.local.keys() == dict(model.named_parameters()).keys()
    assert report.skipped["model.layers.1.mlp.shared_experts.up_proj"] == "not included"
    assert "embedding" in report.local["model.embed_tokens.weight"]
    assert "DeepseekV3TopkRouter" in report.local["model.layers.1.mlp.gate.weight"]
    for pattern in "experts", "gate_up_proj":
        report = offload(make_model("mixtral"), client, "nvfp4", exclude=pattern)
        assert report.local["model.layers.0.mlp.experts.down_proj"] == "excluded"


@pytest.mark.parametrize("model_type", ["qwen3_moe", "gpt_oss", "llama4_text"])
def test_gradients_match_dequantized_model(client, model_type):
    remote, local = make_pair(client, model_type)
    for model in remote, local:
        model(TOKEN_IDS, labels=TOKEN_IDS).loss.backward()
    assert any("router" in name or "gate.weight" in name for name, _ in remote.named_parameters())
    for name, parameter in remote.named_parameters():
        expected = local.get_parameter(name).grad
        torch.testing.assert_close(parameter.grad, expected, rtol=1e-3, atol=1e-4, msg=name)


@pytest.mark.parametrize("model_type", ["mixtral", "gpt_oss"])
def test_save_pretrained_writes_dense_experts(client, model_type, tmp_path):
    remote, _ = make_pair(client, model_type)
    remote.save_pretrained(tmp_path)
    assert_same_logits(remote, AutoModelForCausalLM.from_pretrained(tmp_path))
    assert_same_logits(copy.deepcopy(remote), remote)


def test_lora_on_attention_trains_and_saves_without_reading_experts(client, tmp_path, monkeypatch):
    models = []
    for model in make_pair(client, "qwen3_moe", include="experts"):
        torch.manual_seed(1)
        models.append(get_peft_model(model, LoraConfig(target_modules=["q_proj", "v_proj"])))
        models[-1](TOKEN_IDS, labels=TOKEN_IDS).loss.backward()
    gradients = [[p.grad for p in model.parameters() if p.requires_grad] for model in models]
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-4)
    monkeypatch.setattr(client, "dequantize", None)
    models[0].save_pretrained(tmp_path)


def test_lora_on_experts_keeps_them_local_or_raises(client, tmp_path):
    def apply_lora(model):
        targets = {"target_modules": ["q_proj"], "target_parameters": ["experts.down_proj"]}
        return get_peft_model(model, LoraConfig(**targets))

    adapted = apply_lora(make_model("qwen3_moe"))
    adapted.save_pretrained(tmp_path)
    skipped = offload(adapted, client, "nvfp4").skipped
    assert "adapter" in skipped["base_model.model.model.layers.0.mlp.experts.base_layer"]
    for add_adapter in apply_lora, lambda model: PeftModel.from_pretrained(model, tmp_path):
        with pytest.raises(nc.Error, match="target_parameters .*experts.* exclude"):
            add_adapter(make_pair(client, "qwen3_moe")[0])


@pytest.mark.slow
@pytest.mark.parametrize("model_type", ["gpt_oss", "deepseek_v3"])
def test_compiled_model_makes_the_calls_of_eager_model(client, model_type, monkeypatch):
    remote, local = make_pair(client, model_type)
    compiled = torch.compile(remote, backend="aot_eager", fullgraph=True)
    assert_same_logits(compiled, local)
    counter = CallCounter(client, monkeypatch)
    assert counter.count_calls(compiled, TOKEN_IDS) == counter.count_calls(remote, TOKEN_IDS)
