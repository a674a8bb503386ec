"""`RemoteLinear.weight`: reads give the dequantized values, and writes raise."""

import copy
import io

import numpy as np
import pytest
import torch
from safetensors.torch import load, save
from torch import nn

import narrowcast as nc
from narrowcast.torch import RemoteLinear

MODES = [torch.enable_grad, torch.no_grad, torch.inference_mode]
WRITES = [
    "layer.weight.data += 1",
    "layer.weight.data = torch.ones(8, 32)",
    "layer.weight = nn.Parameter(torch.ones(8, 32))",
    "layer.weight.copy_(torch.ones(8, 32))",
    "layer.weight[0, 1] = 2",
    "layer.weight.detach().T[1:].zero_()",
    "layer.weight.to('cpu').float().reshape(-1).mul_(2)",
    "layer.weight.chunk(2)[1].zero_()",
    "torch.ones(8, 32, out=layer.weight)",
    "torch._foreach_add_([layer.weight], 1)",
    "layer.reset_parameters()",
    "layer.weight.requires_grad_()",
    "layer.weight.requires_grad = True",
]
STATE_WRITES = [
    "state['weight'].add_(1)",
    "state['weight'] *= 2",
    "state['weight'].data.copy_(torch.ones(8, 32))",
    "state['weight'][0, 1] = 2",
    "torch._foreach_mul_(list(state.values()), 2)",
]


@pytest.fixture
def layer(client):
    torch.manual_seed(0)
    return RemoteLinear(client, client.quantize(torch.randn(8, 32), "nvfp4"))


@pytest.mark.parametrize("statement", WRITES)
def test_write_raises_and_preserves_weight(layer, statement):
    for mode in MODES:
        with mode(), pytest.raises(nc.Error, match="RemoteLinear.*before offload"):
            exec(statement, {"layer": layer, "torch": torch, "nn": nn})
    assert torch.equal(layer.weight, layer.dequantize())


@pytest.mark.parametrize("statement", WRITES)
def test_write_raises_in_compiled_function(layer, statement):
    namespace = {"torch": torch, "nn": nn}
    exec(f"def write_weight(layer): {statement}", namespace)
    torch.compiler.reset()
    with pytest.raises((nc.Error, RuntimeError), match="RemoteLinear.*before offload"):
        torch.compile(namespace["write_weight"], backend="aot_eager")(layer)


@pytest.mark.parametrize("statement", STATE_WRITES)
def test_write_through_state_dict_raises(layer, statement):
    for mode in MODES:
        with mode(), pytest.raises(nc.Error, match="RemoteLinear.*before offload"):
            exec(statement, {"state": layer.state_dict(), "torch": torch})


def test_state_dict_is_serializable_and_assignable_after_close(address):
    with nc.connect(address) as client:
        layer = RemoteLinear(
            client, client.quantize(torch.linspace(-1, 1, 256).view(8, 32), "hif8")
        )
        state, expected = layer.state_dict(), layer.dequantize()
    assert torch.equal(load(save(state))["weight"], expected)
    torch.save(state, file := io.BytesIO())
    assert torch.equal(torch.load(io.BytesIO(file.getvalue()))["weight"].add_(1), expected + 1)
    dense = nn.Linear(32, 8, bias=False, device="meta")
    dense.load_state_dict(state, assign=True)
    assert type(dense.weight) is nn.Parameter and torch.equal(dense.weight, expected)
    dense(torch.ones(32)).sum().backward()
    torch.optim.SGD(dense.parameters(), lr=1).step()
    assert torch.equal(dense.weight, expected - 1) and torch.equal(state["weight"], expected)


@pytest.mark.parametrize("mode", MODES)
def test_read_returns_dequantized_values(layer, mode):
    expected, x = layer.dequantize(), torch.randn(2, 32)
    with mode():
        weight = layer.weight.requires_grad_(False)
        assert torch.equal(nn.functional.linear(x, weight), nn.functional.linear(x, expected))
        assert torch.equal(weight.data.T[1:, 2], expected.T[1:, 2])
        assert torch.equal(torch.zeros(8, 32).copy_(weight), expected)
        assert (weight.tolist(), weight[1, 2].item()) == (expected.tolist(), expected[1, 2].item())
        assert np.array_equal(np.asarray(weight), expected.numpy())
        with pytest.raises(ValueError, match="read-only"):
            weight.numpy()[0] = 1
        torch.save(weight, file := io.BytesIO())
        loaded = torch.load(io.BytesIO(file.getvalue()))
        for writable in weight.clone(), weight.double(), copy.deepcopy(weight), loaded:
            assert torch.equal(writable.add_(1).float(), expected + 1)
        assert torch.equal(layer.weight, expected)


@pytest.mark.parametrize("is_compiled", [False, True])
def test_gradient_flows_through_product_with_weight(layer, is_compiled):
    x = torch.ones(1, 32, requires_grad=True)
    options = {"backend": "aot_eager", "fullgraph": True, "disable": not is_compiled}
    torch.compile(lambda x: x @ layer.weight.T, **options)(x).sum().backward()
    torch.testing.assert_close(x.grad[0], layer.dequantize().sum(0))


def test_metadata_needs_no_server(address):
    with nc.connect(address) as client:
        layer = RemoteLinear(client, client.quantize(torch.ones(8, 32), "nvfp4")).half()
    weight = layer.weight
    assert (weight.shape, weight.dtype, weight.device.type) == ((8, 32), torch.float16, "cpu")


def test_client_accepts_weight_as_array(client, layer):
    assert torch.equal(client.cast(layer.weight, "bf16"), layer.dequantize().bfloat16())
