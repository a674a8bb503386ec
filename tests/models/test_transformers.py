"""Llama models: converted, loaded by transformers, and run with their weights on a server."""

import copy
import runpy
import sys
from pathlib import Path

import pytest
import torch
from accelerate import init_empty_weights
from huggingface_hub import snapshot_download
from safetensors.torch import load_file
from tiny_models import convert_checkpoint, save_tokenizer
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, LlamaConfig

import narrowcast as nc
from narrowcast.torch import RemoteLinear, offload

EXAMPLE = Path(__file__).parents[2] / "examples/generate.py"
FORMATS = ["block_fp8", "block_fp8_f32", "fp4_planar", "nvfp4"]
PROMPT = "Why is the sky blue?"


def make_tiny_model(directory):
    """As in SmolLM2, the hidden size is a multiple of 64 but not of 128."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 192, "intermediate_size": 320, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 3, "num_key_value_heads": 1}
    config = LlamaConfig(
        vocab_size=64, tie_word_embeddings=True, initializer_range=0.1, **sizes, **heads
    )
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(directory)
    save_tokenizer(directory)
    return directory


@pytest.fixture(scope="module", params=["tiny", pytest.param("SmolLM2", marks=pytest.mark.slow)])
def source(request, tmp_path_factory):
    if request.param == "tiny":
        return make_tiny_model(tmp_path_factory.mktemp("tiny"))
    files = ["*.json", "model.safetensors", "merges.txt"]
    return Path(snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=files))


def load_model(directory, dtype=torch.float32):
    return AutoModelForCausalLM.from_pretrained(directory, dtype=dtype)


def list_linear_names(model):
    modules = model.named_modules()
    return [n for n, layer in modules if isinstance(layer, torch.nn.Linear) and n != "lm_head"]


def tokenize_prompt(source):
    chat = [{"role": "user", "content": PROMPT}]
    tokenizer = AutoTokenizer.from_pretrained(source)
    return tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")


def generate_greedy(model, inputs):
    """Returns the sequence with 64 new tokens, and the logits of each step."""
    lengths = {"min_new_tokens": 64, "max_new_tokens": 64}
    output = model.generate(
        **inputs, **lengths, do_sample=False, output_logits=True, return_dict_in_generate=True
    )
    return output.sequences, torch.cat(output.logits)


def assert_same_generation(remote, local, inputs):
    tokens, logits = generate_greedy(remote, inputs)
    expected_tokens, expected = generate_greedy(local, inputs)
    print(f"largest difference in logits: {(logits - expected).abs().max():.1e}")
    assert torch.equal(tokens, expected_tokens)
    torch.testing.assert_close(logits, expected, rtol=0, atol=1e-3)


@pytest.mark.parametrize("format", FORMATS)
def test_transformers_weights_match_dequantize(source, format, tmp_path, start_server):
    directory = convert_checkpoint("quantize", source, tmp_path / "quantized", "--format", format)
    dense_directory = convert_checkpoint("dequantize", directory, tmp_path / "dense")
    actual = load_file(dense_directory / "model.safetensors")
    original = load_file(source / "model.safetensors")
    model = load_model(directory, torch.bfloat16)
    with torch.no_grad():  # compressed-tensors unpacks its weights at the first call.
        assert model(torch.tensor([[3, 4]])).logits.isfinite().all()
    expected = model.state_dict()

    converted = {f"{name}.weight" for name in list_linear_names(model)}
    assert len(converted) == 7 * model.config.num_hidden_layers
    assert actual.keys() == original.keys()
    for name, weight in actual.items():
        assert weight.dtype == expected[name].dtype == torch.bfloat16
        assert torch.equal(expected[name], weight), name
        assert torch.equal(original[name], weight) == (name not in converted), name

    # This checks the values that the server computes, independently of the `dequantize` command.
    with nc.connect(start_server("--weights", directory).address) as client:
        assert {bank.name for bank in client.named_banks()} == converted
        for name in sorted(converted)[:7]:
            served_weight = RemoteLinear(client, name).dequantize().bfloat16()
            assert torch.equal(served_weight, expected[name]), name


def test_offloaded_model_matches_dequantized_model(source, client):
    local = load_model(source)
    remote = copy.deepcopy(local)
    report = offload(remote, client, "block_fp8")
    assert (report.moved, list(report.skipped)) == (list_linear_names(local), ["lm_head"])
    for name in report.moved:
        weight = local.get_submodule(name).weight.data
        weight.copy_(client.dequantize(client.quantize(weight, "block_fp8")))
    assert_same_generation(remote, local, tokenize_prompt(source))


def test_meta_model_runs_and_saves_served_weights(source, tmp_path, start_server):
    directory = convert_checkpoint("quantize", source, tmp_path / "quantized", "--format", "nvfp4")
    local = load_model(
        convert_checkpoint("dequantize", directory, tmp_path / "dense", "--dtype", "f32")
    )
    with init_empty_weights():
        remote = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(source)).eval()
    with nc.connect(start_server("--weights", directory).address) as client:
        assert offload(remote, client).moved == list_linear_names(local)
        assert len(client.banks()) == 4 * local.config.num_hidden_layers
        parameters = dict(remote.named_parameters())
        local_state = {
            k: v for k, v in load_file(directory / "model.safetensors").items() if k in parameters
        }
        remote.load_state_dict(local_state, strict=False, assign=True)
        remote.tie_weights()
        assert_same_generation(remote.float(), local, tokenize_prompt(source))
        remote.save_pretrained(tmp_path / "saved")
    assert "quantization_config" not in (tmp_path / "saved/config.json").read_text()
    torch.testing.assert_close(load_model(tmp_path / "saved").state_dict(), local.state_dict())


def test_offloaded_model_saves_dense_checkpoint(source, client, tmp_path):
    remote, inputs = load_model(source), tokenize_prompt(source)
    offload(remote, client, "fp4_planar")
    remote.save_pretrained(tmp_path)
    with torch.no_grad():
        expected = remote(**inputs).logits
        torch.testing.assert_close(
            load_model(tmp_path)(**inputs).logits, expected, rtol=0, atol=1e-3
        )


def test_generate_example_prints_text(source, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["generate.py", PROMPT, "--model", str(source), "--tokens=16"])
    runpy.run_path(EXAMPLE)
    summary, text = capsys.readouterr().out.split("\n", 1)
    layer_count = 7 * AutoConfig.from_pretrained(source).num_hidden_layers
    assert summary == f"{layer_count} layers are on the server, in block_fp8."
    assert len(text.split()) >= 8
