"""The gradients of a streamed model equal those of a fully loaded one."""

import pytest
import torch
from tiny_models import save_model

from narrowcast.calibration import _gradients, _products
from narrowcast.calibration._backward import _sample_gradient, split_batches
from narrowcast.calibration._checkpoint import Checkpoint
from narrowcast.calibration._converter import Converter
from narrowcast.calibration._models import get_model_class, load_config
from narrowcast.calibration._state import State
from narrowcast.calibration._streamed_model import StreamedModel

# The windows fill three batches.
WINDOWS = torch.randint(256, (40, 64), generator=torch.Generator().manual_seed(0))


def compute_gradients(directory):
    """Returns `[windows, tokens, rows]` for each linear layer's weight."""
    model_class, gradients = get_model_class(load_config(directory)), {}
    model = model_class.from_pretrained(directory, dtype=torch.float32)
    for name, layer in model.named_modules():
        if isinstance(layer, torch.nn.Linear):
            parts = gradients[f"{name}.weight"] = []
            layer.register_full_backward_pre_hook(lambda _, g, parts=parts: parts.append(g[0]))
    for seed, batch in enumerate(split_batches(WINDOWS)):
        logits = model(batch, use_cache=False).logits
        logits.backward(_sample_gradient(logits.detach(), torch.Generator().manual_seed(seed)))
    return {name: torch.cat(parts).view(*WINDOWS.shape, -1) for name, parts in gradients.items()}


@pytest.mark.parametrize("name", ["llama", "gemma4", "opt"])
def test_stored_gradients_equal_those_of_the_loaded_model(name, tmp_path, monkeypatch):
    monkeypatch.setattr(_gradients, "_MAX_DIRECTION_TOKENS", 2 * 64)
    monkeypatch.setattr(_products, "_MAX_UPCAST_ELEMENTS", 100 * 64)  # The head has three blocks.
    directory = save_model(name, tmp_path / "in")
    groups = Converter(directory, tmp_path / "out", ["--format=nvfp4"]).plan()
    model = StreamedModel(Checkpoint(directory), load_config(directory), torch.device("cpu"))
    stored = _gradients.OutputGradients(model, WINDOWS, State(tmp_path), groups)
    gradients = compute_gradients(directory)
    for group in groups:
        norms = torch.cat([gradients[weight.name] for weight in group], 2).norm(dim=2).flatten()
        expected_norms = {weight.name: norms / norms.mean() for weight in group}
        torch.testing.assert_close(
            stored.read_token_norms(group), expected_norms, atol=1e-3, rtol=1e-3
        )
        for weight in group:
            expected = gradients[weight.name][[0, 20], :, 3:30].flatten(0, 1)
            error = stored.read_gradients(weight, range(3, 30)) - expected
            assert error.norm() < 2**-4 * expected.norm()  # The precision of FP8.


def test_sampled_gradients_have_the_covariance_of_the_fisher_information():
    logits = torch.tensor([2.0, 0.5, 0, -1, -torch.inf])
    samples = _sample_gradient(logits.repeat(2, 20000, 1), torch.Generator().manual_seed(0))
    samples, p = samples.flatten(0, 1), logits.softmax(0)
    expected = p.diag() - p.outer(p)
    torch.testing.assert_close(samples.T @ samples / len(samples), expected, atol=0.005, rtol=0)
