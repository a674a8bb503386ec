"""Repeated small calls, which read and write the memory of torch tensors directly."""

import pytest
import torch

import narrowcast as nc


@pytest.fixture
def bank(client):
    torch.manual_seed(0)
    return client.load(client.quantize(torch.randn(32, 32), "mxfp8"))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_tensors_of_one_shape_and_any_layout_give_same_values(client, address, bank, dtype):
    x = torch.randn(2, 3, 32, dtype=dtype)
    with nc.connect(address, shared_memory=False) as grpc_client:
        expected = grpc_client.linear(x, bank)
    variants = [
        x,
        torch.cat([-x, x])[2:],  # It has a storage offset.
        x.permute(2, 1, 0).contiguous().permute(2, 1, 0),
        torch._neg_view(-x),
        torch.nn.Parameter(x),
    ]
    results = [client.linear(variant, bank) for variant in 2 * variants]
    assert all(y.dtype == dtype and torch.equal(y, expected) for y in results)
    assert len({y.data_ptr() for y in results}) == len(results)


def test_repeated_call_rejects_tensors_without_dense_memory(client, bank):
    x = torch.randn(1, 32)
    client.linear(x, bank)
    for tensor in x.to("meta"), x.to_sparse(), x.to_sparse_csr():
        with pytest.raises(nc.Error, match="must be dense"):
            client.linear(tensor, bank)


def test_result_follows_input_device_and_not_default_device(client, bank):
    x = torch.randn(1, 32)
    with torch.inference_mode():
        expected = client.linear(x, bank)
    with torch.device("meta"):
        y = client.linear(x, bank)
    assert torch.equal(y, expected) and not y.is_inference()


def test_repeated_mlp_rejects_backward_pass(client, bank):
    x = torch.randn(1, 32, requires_grad=True)
    expected = client.mlp(2 * x.detach(), up=bank, down=bank)
    y = client.mlp(2 * x, up=bank, down=bank)
    assert torch.equal(y, expected)
    with pytest.raises(nc.Error, match="no gradient"):
        y.sum().backward()
