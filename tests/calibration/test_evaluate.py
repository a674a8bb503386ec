"""`narrowcast-torch evaluate`."""

import math
import shutil
import subprocess

import pytest
import torch
import transformers as tf
from tiny_models import LLAMA, MODELS, make_tokenizer

from narrowcast.calibration.__main__ import main
from narrowcast.calibration._evaluate import _load_model, score_tokens, summarize_scores
from narrowcast.calibration._text import read_windows


@pytest.mark.parametrize("format", ["nvfp4", "block_fp8_f32", "nvfp4 --override down_proj=fp8"])
def test_scores_equal_those_computed_from_dequantized_weights(
    format, llama, text, tmp_path, run_command
):
    packed, dense = tmp_path / "packed", tmp_path / "dense"
    subprocess.run(
        ["narrowcast", "quantize", llama, packed, "--format", *format.split()], check=True
    )
    subprocess.run(["narrowcast", "dequantize", packed, dense], check=True)
    flags = "--text", text, "--tokens=256", "--window=64"
    reference, candidate = run_command("evaluate", llama, packed, *flags)["results"]

    windows = read_windows(make_tokenizer(), [text], 4, 64)
    with torch.no_grad():
        expected, actual = (
            tf.LlamaForCausalLM.from_pretrained(path, dtype=torch.float32)(windows, labels=windows)
            for path in (llama, dense)
        )
    p, q = (torch.distributions.Categorical(logits=o.logits[:, :-1]) for o in (expected, actual))
    agreement = (p.mode == q.mode).double().mean().item()
    assert candidate["tokens"] == 4 * 63
    assert candidate["kl"]["mean"] == pytest.approx(
        torch.distributions.kl_divergence(p, q).mean().item(), rel=0.01
    )
    assert candidate["perplexity"]["mean"] == pytest.approx(actual.loss.exp().item(), rel=1e-5)
    assert candidate["top1_agreement"]["mean"] == pytest.approx(agreement)
    assert reference["perplexity"]["mean"] == pytest.approx(expected.loss.exp().item(), rel=1e-5)
    assert reference["kl"] == {"mean": 0, "standard_error": 0}


@pytest.mark.parametrize("format", ["nvfp4", "block_fp8_f32"])
def test_unquantized_f32_tensors_are_not_rounded(format, tmp_path):
    model = MODELS["llama"]()
    model.save_pretrained(tmp_path / "in")
    command = ["narrowcast", "quantize", tmp_path / "in", tmp_path / "out", "--format", format]
    subprocess.run(command, check=True)
    loaded = _load_model(tmp_path / "out", torch.device("cpu"))
    assert torch.equal(loaded.model.embed_tokens.weight, model.model.embed_tokens.weight)
    assert loaded(torch.tensor([[1, 2]])).logits.dtype == torch.float32


def test_prints_earlier_results_when_a_candidate_fails(llama, text, tmp_path, capsys):
    shutil.copy(llama / "config.json", tmp_path)
    assert main(["evaluate", str(llama), str(tmp_path), f"--text={text}", "--tokens=512"]) == 1
    output, errors = capsys.readouterr()
    assert str(llama) in output
    assert str(tmp_path) in errors


def test_standard_errors_treat_each_segment_as_one_sample():
    segment_means = torch.tensor([1.0, 2.0, 3.0, 6.0]).double()
    summary = summarize_scores(segment_means.repeat_interleave(64).repeat(3, 1), "model")
    error = segment_means.std().item() / 2
    assert summary["kl"] == pytest.approx({"mean": 3, "standard_error": error})
    assert summary["perplexity"]["standard_error"] == pytest.approx(math.exp(3) * error)


def test_a_token_that_both_models_mask_adds_no_divergence():
    logits = torch.tensor([[0.0, 0.0, -torch.inf]])
    scores = score_tokens(logits, logits, torch.tensor([1]))
    assert scores[:, 0].tolist() == pytest.approx([0, math.log(2), 1])


def test_rejects_a_candidate_with_another_vocabulary(llama, text, tmp_path, get_error):
    tf.LlamaConfig(**LLAMA | {"vocab_size": 300}).save_pretrained(tmp_path)
    assert "vocabulary of 300 tokens, expected 264" in get_error(
        "evaluate", llama, tmp_path, "--text", text
    )
