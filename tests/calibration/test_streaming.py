"""A model that is run a unit at a time gives the same Hessians as a fully loaded one."""

import threading

import pytest
import torch
from tiny_models import MODELS, save_model

from narrowcast.calibration._checkpoint import Checkpoint
from narrowcast.calibration._hessians import HessianCollector
from narrowcast.calibration._lockstep import start_passes
from narrowcast.calibration._models import get_model_class, load_config
from narrowcast.calibration._products import ProductMode
from narrowcast.calibration._streamed_model import StreamedModel

QUICK_MODELS = ["llama", "qwen3_moe", "gpt_oss"]
# The windows fill two batches.
WINDOWS = torch.randint(256, (40, 64), generator=torch.Generator().manual_seed(0))


def open_model(name, directory):
    save_model(name, directory)
    return StreamedModel(Checkpoint(directory), load_config(directory), torch.device("cpu"))


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[] if n in QUICK_MODELS else pytest.mark.slow) for n in MODELS]
)
def test_streamed_hessians_equal_those_of_the_loaded_model(name, tmp_path):
    streamed = open_model(name, tmp_path)
    loaded = get_model_class(load_config(tmp_path)).from_pretrained(
        tmp_path, dtype=torch.float32, experts_implementation="eager"
    )
    parameters = {n: p for n, p in loaded.named_parameters() if ".layers." in n or ".h." in n}
    expected, actual = HessianCollector(parameters), HessianCollector(parameters)
    with torch.no_grad(), ProductMode(parameters, expected, upcast=False):
        loaded(input_ids=WINDOWS)
    with start_passes(streamed, WINDOWS) as passes:
        while unit := passes.get_next_unit():
            passes.advance(unit, actual, lambda fraction: None)
            assert all(p.isnan().all() for p in unit.module.parameters())

    matrices = {n for n, p in parameters.items() if p.ndim > 1 and "bias" not in n}
    assert {name for name, _ in actual.statistics} == {n for n in matrices if "vision" not in n}
    assert actual.statistics.keys() == expected.statistics.keys()
    for key, statistics in expected.statistics.items():
        hessian = statistics.compute_hessian()
        error = actual.statistics[key].compute_hessian() - hessian
        assert error.norm() <= 1e-4 * hessian.norm(), key


def test_an_error_in_a_unit_ends_every_thread(tmp_path):
    model, thread_count = open_model("llama", tmp_path), threading.active_count()
    with pytest.raises(IndexError), start_passes(model, WINDOWS + 1000) as passes:
        passes.advance(passes.get_next_unit(), None, lambda fraction: None)
    assert threading.active_count() == thread_count
