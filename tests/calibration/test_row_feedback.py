"""Error feedback between rows, through a real server."""

import functools

import pytest
import torch

import narrowcast
from narrowcast.calibration import _row_feedback

ROW_COUNT, COL_COUNT = 200, 64


@pytest.fixture(params=["nvfp4", "fp4_planar"])
def solve(request, address):
    """Returns a function that gives the values of matrices, with and without row feedback."""
    options = {"format": request.param, "hessian": torch.ones(COL_COUNT)}
    options |= {"global_scale": 2.0**-8} if request.param == "nvfp4" else {}

    def run(matrices, gradients):
        quantize = functools.partial(client.quantize, **options)
        readers = [lambda rows, g=g: g[:, rows.start : rows.stop] for g in gradients]
        coupled = _row_feedback.quantize_with_row_feedback(client, quantize, matrices, readers)
        return [
            torch.cat([client.dequantize(result, dtype="f32") for result in results])
            for results in (coupled, map(quantize, matrices))
        ]

    torch.manual_seed(0)
    with narrowcast.connect(address) as client:
        yield run


@pytest.mark.parametrize("max_group_rows", [4096, 150])
def test_rows_with_equal_gradients_cancel_their_errors(max_group_rows, solve, monkeypatch):
    monkeypatch.setattr(_row_feedback, "_MAX_GROUP_ROWS", max_group_rows)
    matrices, gradients = torch.randn(2, ROW_COUNT, COL_COUNT), torch.randn(8192, ROW_COUNT)
    # The smaller gradients are quantized later, and one error of the two remains.
    gradients = [gradients, 0.5 * gradients]
    coupled, plain = (
        (torch.cat(gradients, 1) @ (values - matrices.flatten(0, 1))).square().sum()
        for values in solve(list(matrices), gradients)
    )
    assert coupled < 0.5 * plain


@pytest.mark.parametrize("gradients", [torch.zeros(8192, ROW_COUNT), torch.ones(2, ROW_COUNT)])
def test_zero_or_few_gradients_give_the_result_without_feedback(gradients, solve):
    assert torch.equal(*solve([torch.randn(ROW_COUNT, COL_COUNT)], [gradients]))
