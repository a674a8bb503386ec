"""The weights of tokens in a Hessian, and its shrinkage."""

import weakref

import pytest
import torch
from tiny_models import MODELS

from narrowcast.calibration._hessians import HessianCollector, InputStatistics
from narrowcast.calibration._products import ProductMode


@pytest.mark.parametrize("has_gradients", [False, True])
def test_a_hessian_weights_its_tokens_and_shrinks_all_but_the_first(has_gradients):
    torch.manual_seed(0)
    model, windows = MODELS["llama"]().eval(), torch.randint(256, (7, 64))
    layers = {f"{n}.weight": m for n, m in model.named_modules() if ".1." in n and "_proj" in n}
    inputs, norms = {}, torch.rand(7, 64)
    for name, layer in layers.items():
        layer.register_forward_pre_hook(lambda _, x, n=name: inputs.setdefault(n, []).append(x[0]))
    parameters = {name: layer.weight for name, layer in layers.items()}
    gradient_norms = dict.fromkeys(layers, norms.flatten()) if has_gradients else None
    collector = HessianCollector(parameters, gradient_norms)
    with torch.no_grad(), ProductMode(parameters, collector, upcast=False):
        for batch in windows[:1], windows[1:]:
            model(batch)

    assert len(set(collector.statistics.values())) == 4
    for name in layers:
        x, weights = torch.cat(inputs[name]).double(), torch.ones(7, 64).double()
        weights[:, 0] = 33 if any(part in name for part in ("q_proj", "k_proj", "v_proj")) else 1
        weights = weights.sqrt() * norms if has_gradients else weights
        diagonal = torch.einsum("bt,bti->i", weights[:, 1:], x[:, 1:] ** 2)
        expected = torch.einsum("bt,bti,btj->ij", weights, x, x)
        expected += diagonal.diag() * 2 * len(diagonal) / windows.numel()
        hessian = collector.statistics[name, None].compute_hessian()
        assert (hessian - expected).norm() <= 1e-5 * expected.norm()


@pytest.mark.parametrize(("token_count", "shape"), [(8, (500,)), (1000, (500, 500))])
def test_a_hessian_is_diagonal_with_few_tokens_and_otherwise_symmetric(token_count, shape):
    torch.manual_seed(0)
    statistics, x = InputStatistics(500), torch.randn(token_count, 500)
    for batch in x.split(100):
        statistics.add_tokens(batch)
    hessian = statistics.compute_hessian()
    assert hessian.shape == shape
    assert torch.equal(hessian, hessian.t())
    diagonal = x.square().sum(0)
    expected = x.T @ x + diagonal.diag() if hessian.ndim == 2 else diagonal
    torch.testing.assert_close(hessian, expected, atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize(("token_count", "is_kept"), [(100, False), (1000, True)])
def test_a_hessian_is_repeatable_and_is_not_kept_beside_fewer_tokens(token_count, is_kept):
    statistics = InputStatistics(500)
    statistics.add_tokens(torch.randn(token_count, 500))
    hessian = statistics.compute_hessian()
    assert statistics.compute_hessian() is hessian
    expected, reference = hessian.clone(), weakref.ref(hessian)
    del hessian
    assert (reference() is not None) == is_kept
    assert torch.equal(statistics.compute_hessian(), expected)


def test_weights_with_one_input_but_different_gradients_have_their_own_hessians():
    weights, x = {name: torch.randn(4, 8) for name in "abc"}, torch.randn(32, 8)
    norms = torch.rand(32)
    collector = HessianCollector(weights, {"a": norms, "b": norms, "c": torch.rand(32)})
    with ProductMode(weights, collector, upcast=False):
        for weight in weights.values():
            torch.nn.functional.linear(x, weight)
    a, b, c = collector.statistics.values()
    assert a is b is not c
