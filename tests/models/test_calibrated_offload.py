"""`offload` with calibration batches."""

import copy

import pytest
import torch
from tiny_models import make_model

import narrowcast as nc
from narrowcast.torch import offload


@pytest.mark.parametrize("model_type, include", [("llama", ()), ("mixtral", "experts")])
def test_calibration_lowers_error_on_other_tokens(client, model_type, include):
    original = make_model(model_type).train()
    # Few distinct tokens make the inputs correlated, as in a trained model.
    *batches, held_out = torch.randint(3, 9, (5, 4, 32))
    errors = []
    for calibration in None, [batches[0], *({"input_ids": batch} for batch in batches[1:])]:
        model = copy.deepcopy(original)
        report = offload(model, client, "nvfp4", include=include, calibration=calibration)
        assert model.training and not any("no token" in r for r in report.fallbacks.values())
        assert model.config._experts_implementation == original.config._experts_implementation
        with torch.no_grad():
            difference = model(held_out).logits - original(held_out).logits
        errors.append(difference.norm(dim=-1).median())
    assert errors[1] < 0.75 * errors[0]


def test_experts_that_no_token_reached_get_default_rule(client):
    calibrated, plain = make_model("qwen3_moe"), make_model("qwen3_moe")
    options = {"format": "nvfp4", "include": "layers.0.mlp.experts"}
    report = offload(calibrated, client, calibration=[torch.tensor([[5]])], **options)
    offload(plain, client, **options)
    unreached = [name for name, reason in report.fallbacks.items() if "no token" in reason]
    assert (len(report.fallbacks), len(unreached)) == (2 * 12, 2 * (12 - 3))
    name, _, index = unreached[0].removesuffix("]").partition("[")
    assert torch.equal(*(model.state_dict()[name][int(index)] for model in (calibrated, plain)))


def test_invalid_calibration_is_rejected(client):
    model, batch = make_model("llama"), torch.tensor([[5, 6]])
    for options, message in [
        ({"calibration": [batch]}, "pass a format"),
        ({"calibration": [batch], "format": "nvfp4", "rule": "search"}, "omit rule"),
        ({"calibration": [batch], "format": "hif8"}, "needs one of .*nvfp4"),
        ({"calibration": batch, "format": "nvfp4"}, r"pass \[batch\]"),
        ({"calibration": [], "format": "nvfp4"}, "reached no selected layer"),
    ]:
        with pytest.raises(nc.Error, match=message):
            offload(model, client, **options)
