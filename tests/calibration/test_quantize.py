"""`narrowcast-torch quantize`, through a real server and the converter."""

import json
import shutil
import signal
import subprocess
import sys

import pytest
import torch
import transformers as tf
from safetensors.torch import load_file, save_file
from tiny_models import MODELS, make_tokenizer, save_model

import narrowcast
from narrowcast.calibration import _gradients, _sampling
from narrowcast.calibration._group_solver import GroupSolver
from narrowcast.calibration._text import read_windows

SIZE = "--tokens=2048", "--window=64"
# The command, with a SIGKILL in place of its sixth group.
KILLED_COMMAND = """
import itertools, signal, sys
sys.path.insert(0, sys.argv.pop(1))
from narrowcast.calibration.__main__ import main
from narrowcast.calibration._group_solver import GroupSolver
solve, calls = GroupSolver.solve, itertools.count()
GroupSolver.solve = lambda *a: solve(*a) if next(calls) < 5 else signal.raise_signal(signal.SIGKILL)
main()
"""


@pytest.fixture
def quantize(run_command, address, text):
    def run(model, output, *flags):
        flags = "--text", text, "--server", address, *SIZE, *flags
        return run_command("quantize", model, output, *flags)

    return run


@pytest.fixture
def measure_kl(run_command, text):
    """Dequantizes first, because transformers does not load what only vLLM is the target of."""

    def measure(reference, *outputs):
        candidates = [path.with_suffix(".dense") for path in outputs]
        for output, dense in zip(outputs, candidates, strict=True):
            subprocess.run(["narrowcast", "dequantize", output, dense], check=True)
        flags = "--text", text, "--tokens=448", "--window=64"
        rows = run_command("evaluate", reference, *candidates, *flags)["results"]
        return [row["kl"]["mean"] for row in rows[1:]]

    return measure


@pytest.fixture
def solved_groups(monkeypatch):
    """The groups that the command has solved."""
    groups, solve = [], GroupSolver.solve
    monkeypatch.setattr(GroupSolver, "solve", lambda *a: groups.append(a[1]) or solve(*a))
    return groups


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


def read_tensors(directory):
    return {k: v for path in directory.glob("*.safetensors") for k, v in load_file(path).items()}


def edit_tensor(directory, name, edit):
    for path in directory.glob("*.safetensors"):
        if name in (tensors := {k: v.clone() for k, v in load_file(path).items()}):
            edit(tensors[name])
            save_file(tensors, path, {"format": "pt"})


def mark_slow(cases, quick_count):
    slow_cases = [pytest.param(*case, marks=pytest.mark.slow) for case in cases[quick_count:]]
    return cases[:quick_count] + slow_cases


CASES = [("llama", "nvfp4"), ("qwen3_moe", "fp4_planar"), ("llama", "fp4_planar")]
CASES += [(n, "fp4_planar" if n == "gpt_oss" else "nvfp4") for n in MODELS if n != "llama"]
FP8_CASES = [("llama", "block_fp8_f32"), ("llama", "mxfp8")]


@pytest.mark.parametrize(("name", "format"), mark_slow(CASES + FP8_CASES, quick_count=2))
def test_calibration_at_least_halves_the_divergence(name, format, tmp_path, quantize, measure_kl):
    model, flags = save_model(name, tmp_path / "in"), ["--format", format, "--allow-unportable"]
    report = quantize(model, tmp_path / "calibrated", *flags)
    subprocess.run(["narrowcast", "quantize", model, tmp_path / "plain", *flags], check=True)
    calibrated, plain = measure_kl(model, tmp_path / "calibrated", tmp_path / "plain")
    assert calibrated < 0.5 * plain
    assert all("experts" in n for n in report["calibration"]["fallbacks"].get("unreached", []))
    assert not (tmp_path / "calibrated.calibration").exists()


@pytest.mark.parametrize(("name", "format"), mark_slow([c for c in CASES if "gpt_oss" not in c], 0))
def test_gradients_lower_the_divergence(name, format, tmp_path, quantize, measure_kl):
    model, flags = save_model(name, tmp_path / "in"), ["--format", format, "--allow-unportable"]
    quantize(model, tmp_path / "forward", *flags)
    report = quantize(model, tmp_path / "backward", *flags, "--gradients")
    assert report["calibration"]["gradient_weights"] >= 8
    forward, backward = measure_kl(model, tmp_path / "forward", tmp_path / "backward")
    assert backward < forward


def test_gradients_weight_tokens_and_row_feedback_lowers_the_divergence(
    llama, tmp_path, quantize, measure_kl, monkeypatch
):
    quantize(llama, tmp_path / "forward", "--format=nvfp4")
    quantize(llama, tmp_path / "both", "--format=nvfp4", "--gradients")
    monkeypatch.setattr(GroupSolver, "_has_gradients", lambda *_: False)
    quantize(llama, tmp_path / "tokens", "--format=nvfp4", "--gradients")
    assert read_files(tmp_path / "tokens") != read_files(tmp_path / "forward")
    both, tokens = measure_kl(llama, tmp_path / "both", tmp_path / "tokens")
    assert both < 0.9 * tokens


def test_gradients_run_no_backward_pass_if_only_experts_are_converted(
    tmp_path, quantize, monkeypatch
):
    monkeypatch.delattr(_gradients, "run_backward_pass")
    model = save_model("gpt_oss", tmp_path / "in")
    report = quantize(model, tmp_path / "out", "--format=fp4_planar", "--gradients")
    assert report["calibration"]["gradient_weights"] == 0


def test_an_interrupted_backward_pass_resumes_to_the_same_bytes(
    llama, tmp_path, quantize, monkeypatch
):
    flags = "--format=nvfp4", "--gradients", "--bits=5.5"
    quantize(llama, tmp_path / "expected", *flags)
    seeds, run_backward_pass = [], _gradients.run_backward_pass

    def interrupt_second_pass(model, batch, seed, *arguments):
        run_backward_pass(model, batch, seed, *arguments)
        seeds.append(seed)
        if len(seeds) == 2:
            raise KeyboardInterrupt

    monkeypatch.setattr(_gradients, "run_backward_pass", interrupt_second_pass)
    with pytest.raises(AssertionError, match="to resume"):
        quantize(llama, tmp_path / "actual", *flags)
    quantize(llama, tmp_path / "actual", *flags)
    assert seeds == [0, 1, 1]
    assert read_files(tmp_path / "actual") == read_files(tmp_path / "expected")


def test_an_interrupted_run_resumes_to_the_same_bytes(
    llama, tmp_path, quantize, solved_groups, monkeypatch
):
    quantize(llama, tmp_path / "expected", "--format=nvfp4")
    assert len(solved_groups) == 8
    solve = GroupSolver.solve

    def interrupt(*flags):
        def solve_five_groups(*arguments):
            if len(solved_groups) == 5:
                raise KeyboardInterrupt
            return solve(*arguments)

        solved_groups.clear()
        with monkeypatch.context() as patch, pytest.raises(AssertionError, match="to resume"):
            patch.setattr(GroupSolver, "solve", solve_five_groups)
            quantize(llama, tmp_path / "actual", "--format=nvfp4", "--force", *flags)
        solved_groups.clear()

    for flags, expected_count in ([], 3), (["--tokens=1024"], 8):
        interrupt(*flags)
        quantize(llama, tmp_path / "actual", "--format=nvfp4", "--force")
        assert len(solved_groups) == expected_count
        assert read_files(tmp_path / "actual") == read_files(tmp_path / "expected")


@pytest.mark.slow
def test_a_killed_run_without_text_resumes_to_the_same_bytes(
    llama, tmp_path, run_command, solved_groups
):
    flags, source = ["--format=nvfp4", "--bits=5.5", *SIZE], f"{narrowcast.__path__[0]}/.."
    command = [sys.executable, "-c", KILLED_COMMAND, source, "quantize", llama, tmp_path / "actual"]
    assert subprocess.run([*command, *flags]).returncode == -signal.SIGKILL
    run_command("quantize", llama, tmp_path / "actual", *flags)
    resumed_count = len(solved_groups)
    run_command("quantize", llama, tmp_path / "expected", *flags)
    assert len(solved_groups) - resumed_count == resumed_count + 5
    assert read_files(tmp_path / "actual") == read_files(tmp_path / "expected")


def test_sampling_gives_the_same_output_when_the_model_does_not_fit(
    llama, tmp_path, run_command, address, monkeypatch
):
    flags = "--format=nvfp4", "--tokens=512", "--window=8", "--server", address
    assert run_command("quantize", llama, tmp_path / "a", *flags)["calibration"]["tokens"] == 512
    monkeypatch.setattr(_sampling, "_get_free_bytes", lambda device: 0)
    run_command("quantize", llama, tmp_path / "b", *flags)
    assert read_files(tmp_path / "a") == read_files(tmp_path / "b")


def test_bits_keeps_the_most_sensitive_group_in_fp8(llama, tmp_path, quantize, measure_kl):
    model, name = shutil.copytree(llama, tmp_path / "in"), "model.layers.0.self_attn.o_proj.weight"
    edit_tensor(model, name, lambda weight: weight.mul_(32))
    report = quantize(model, tmp_path / "mixed", "--format=nvfp4", "--bits=4.75")
    assert report["calibration"]["bits"] <= 4.75
    assert [row["name"] for row in report["converted"] if row["format"] != "nvfp4"] == [name]
    scales = read_tensors(tmp_path / "mixed")[f"{name}_scale"]
    assert torch.equal(scales, scales.bfloat16().to(scales.dtype))
    quantize(model, tmp_path / "uniform", "--format=nvfp4")
    mixed, uniform = measure_kl(model, tmp_path / "mixed", tmp_path / "uniform")
    assert mixed < 0.9 * uniform


@pytest.mark.parametrize(
    ("name", "flags"), mark_slow([("llama", []), ("llama", ["--gradients"]), ("qwen3_moe", [])], 2)
)
def test_sensitivities_sum_to_about_the_measured_divergence(
    name, flags, tmp_path, quantize, measure_kl
):
    model, path = save_model(name, tmp_path / "in"), tmp_path / "sensitivity.json"
    # The estimate omits products of two tokens' errors, which are zero after the last attention.
    flags = *flags, "--format=fp4_planar", "--include=layers.1.mlp", "--allow-unportable"
    quantize(model, tmp_path / "out", *flags, "--sensitivity", path)
    estimate = sum(group["sensitivity"] for group in json.loads(path.read_text())["groups"])
    (measured,) = measure_kl(model, tmp_path / "out")
    assert 0.7 < estimate / measured < 1.4


def test_activations_writes_the_scale_of_the_largest_input(llama, text, tmp_path, quantize):
    quantize(llama, tmp_path / "out", "--format=nvfp4", "--activations")
    model, expected = tf.LlamaForCausalLM.from_pretrained(llama, dtype=torch.float32), {}
    for name, layer in model.named_modules():
        if name.endswith("_proj"):
            layer.register_forward_pre_hook(
                lambda _, x, name=name: expected.update({name: 2688 / x[0].abs().max().item()})
            )
    model(read_windows(make_tokenizer(), [text], 32, 64))
    tensors = read_tensors(tmp_path / "out")
    actual = {name: tensors[f"{name}.input_global_scale"].item() for name in expected}
    assert actual == pytest.approx(expected, rel=1e-5)


def test_experts_with_few_tokens_are_reported(tmp_path, quantize):
    model = save_model("qwen3_moe", tmp_path / "in")
    # With equal scores, every token selects the same two experts.
    edit_tensor(model, "model.layers.0.mlp.gate.weight", torch.Tensor.zero_)
    report = quantize(model, tmp_path / "out", "--format=fp4_planar", "--tokens=8", "--window=8")
    fallbacks = report["calibration"]["fallbacks"]
    assert sum("layers.0.mlp.experts" in name for name in fallbacks["unreached"]) == 2 * 3
    # Only layer 1 divides its 8 tokens, so that an expert has fewer than a 16th of 64 columns.
    assert fallbacks["diagonal"]
    assert sum("layers.0.mlp.experts" in name for name in fallbacks["shrinkage"]) == 2 * 3
    assert all("layers.1.mlp.experts" in name for name in fallbacks["diagonal"])


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--format=hif8", "--allow-unportable"], "--format must be one of"),
        (["--format=nvfp4", "--bits=4.2"], "--bits must be at least 4.5"),
        (["--format=block_fp8", "--bits=9"], "no weight has a 4-bit format"),
        (["--format=nvfp4", "--tokens=32"], "--tokens must be at least --window, 64; got 32"),
        (["--format=nvfp4", "--window=4096"], "at most the model's context, 2048"),
        (["--format=nvfp4", "--device=tpu"], "--device tpu is not available"),
        (["--format=nvfp4", "--exclude=absent"], "absent"),
    ],
)
def test_rejects_invalid_flags_before_writing(flags, message, llama, text, tmp_path, get_error):
    assert message in get_error("quantize", llama, tmp_path / "out", "--text", text, *SIZE, *flags)
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("command", ["quantize", "evaluate"])
def test_rejects_a_token_id_outside_the_vocabulary(command, llama, text, tmp_path, get_error):
    model, tokenizer = shutil.copytree(llama, tmp_path / "in"), make_tokenizer()
    tokenizer.add_tokens([*(f"unused{index}" for index in range(7)), "five"])
    tokenizer.save_pretrained(model)
    arguments = [tmp_path / "out", "--format=nvfp4"] if command == "quantize" else [model]
    error = get_error(command, model, *arguments, "--text", text, *SIZE)
    assert "token id 264, but the model's vocab_size is 264" in error


def test_sensitivity_does_not_overwrite_other_files(llama, text, tmp_path, get_error, quantize):
    (output := tmp_path / "out").mkdir()
    (notes := tmp_path / "notes.txt").write_text("notes")
    command = "quantize", llama, output, "--text", text, "--format=nvfp4", *SIZE, "--sensitivity"
    for path in text, llama / "config.json", output / "sensitivity.json":
        assert "would modify" in get_error(*command, path, "--force")
    assert "is not a sensitivity file" in get_error(*command, notes)
    assert notes.read_text() == "notes"
    quantize(llama, output, "--format=nvfp4", "--sensitivity", notes, "--force")
    quantize(llama, tmp_path / "second", "--format=nvfp4", "--sensitivity", notes)


def test_keeps_a_directory_that_has_the_name_of_the_state(llama, text, tmp_path, get_error):
    (notes := tmp_path / "out.calibration/notes.txt").parent.mkdir()
    notes.write_text("notes")
    error = get_error("quantize", llama, tmp_path / "out", "--text", text, "--format=nvfp4", *SIZE)
    assert "is needed for intermediate results" in error
    assert notes.read_text() == "notes"


@pytest.mark.parametrize("flags", [SIZE, [*SIZE, "--gradients"]])
def test_names_the_first_weight_whose_input_is_not_finite(flags, llama, text, tmp_path, get_error):
    model = shutil.copytree(llama, tmp_path / "in")
    edit_tensor(model, "model.layers.1.input_layernorm.weight", lambda w: w.fill_(torch.inf))
    error = get_error("quantize", model, tmp_path / "out", "--text", text, "--format=nvfp4", *flags)
    assert "the input of model.layers.1." in error
