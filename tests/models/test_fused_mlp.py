"""Dense feed-forward modules, which make one Mlp call while that cannot change their behaviour."""

import copy

import pytest
import torch
from tiny_models import CallCounter
from torch import nn
from torch.nn import functional

from narrowcast.torch import RemoteLinear, offload

X = torch.linspace(-3, 3, 6 * 64).view(2, 3, 64).sin() * 3


class Mlp(nn.Module):
    def __init__(self, compute=None, bias=False, names=("gate_proj", "up_proj")):
        super().__init__()
        for name in names:
            self.add_module(name, nn.Linear(64, 192 if name == "gate_up_proj" else 96, bias))
        self.down_proj, self.act_fn, self.swiglu_limit = nn.Linear(96, 64, bias), nn.SiLU(), 0.5
        self.compute = compute or (lambda m, x: m.down_proj(m.compute_hidden(x)))

    def compute_hidden(self, x):
        return self.act_fn(self.gate_proj(x)) * self.up_proj(x)

    def forward(self, x):
        return self.compute(self, x)


def compute_clamped(m, x):
    gate, up = m.gate_proj(x).clamp(max=m.swiglu_limit), m.up_proj(x).clamp(-0.5, 0.5)
    return m.down_proj(m.act_fn(gate) * up)


def compute_chunked(m, x):
    gate, up = m.gate_up_proj(x).chunk(2, -1)
    return m.down_proj(up * functional.gelu(gate, approximate="tanh"))


FUSED_MODULES = {
    "swiglu": Mlp,
    "biases": lambda: Mlp(bias=True),
    "up_first": lambda: Mlp(names=("up_proj", "gate_proj")),
    "misnamed": lambda: Mlp(lambda m, x: m.down_proj(m.gate_proj(x) * m.act_fn(m.up_proj(x)))),
    "clamped": lambda: Mlp(compute_clamped),
    "gate_up": lambda: Mlp(compute_chunked, True, ["gate_up_proj"]),
    "sequential": lambda: nn.Sequential(nn.Linear(64, 96), nn.GELU(), nn.Linear(96, 32)),
}
UNFUSED_MODULES = {
    "residual": lambda: Mlp(lambda m, x: m.down_proj(m.compute_hidden(x)) + x),
    "scaled_input": lambda: Mlp(lambda m, x: m.down_proj(m.compute_hidden(x * 1.001))),
    "scaled_hidden": lambda: Mlp(lambda m, x: m.down_proj(m.compute_hidden(x) * 1.001)),
    "shifted_tokens": lambda: Mlp(lambda m, x: m.down_proj(m.compute_hidden(x).roll(1, 1))),
    "clamped_hidden": lambda: Mlp(lambda m, x: m.down_proj(m.compute_hidden(x).clamp(max=1e4))),
    "relu": lambda: nn.Sequential(nn.Linear(64, 96), nn.ReLU(), nn.Linear(96, 32)),
}


@pytest.fixture
def counter(client, monkeypatch):
    return CallCounter(client, monkeypatch)


def make_pair(client, make_module, format="nvfp4", **options):
    torch.manual_seed(0)
    local = make_module()
    remote, random_state = copy.deepcopy(local), torch.get_rng_state()
    report = offload(remote, client, format, **options)
    assert torch.equal(torch.get_rng_state(), random_state)
    local.load_state_dict(remote.state_dict())
    return remote, local, report


@pytest.mark.parametrize("format", ["nvfp4", "block_fp8"])
@pytest.mark.parametrize("name", FUSED_MODULES)
def test_matching_module_makes_one_call(client, counter, name, format):
    remote, local, report = make_pair(client, FUSED_MODULES[name], format)
    assert report.fused == [""] and counter.count_calls(remote, X) == (0, 1)
    assert isinstance(remote, type(local)) and type(remote).__name__ == type(local).__name__
    assert all(type(remote.get_submodule(name)) is RemoteLinear for name in report.moved)
    with torch.no_grad():
        torch.testing.assert_close(remote(X), local(X))


@pytest.mark.parametrize("name", UNFUSED_MODULES)
def test_module_with_other_formula_calls_each_layer(client, counter, name):
    remote, local, report = make_pair(client, UNFUSED_MODULES[name])
    assert report.fused == [] and counter.count_calls(remote, X) == (2, 0)
    torch.testing.assert_close(remote(X), local(X))


@pytest.mark.parametrize("child", ["gate_proj", "down_proj", "act_fn"])
def test_hook_or_wrapper_suspends_fusion(client, counter, child):
    remote, local, _ = make_pair(client, Mlp)
    clone = copy.deepcopy(remote)
    for model in local, remote:
        handle = model.get_submodule(child).register_forward_hook(lambda _, __, y: 2 * y)
    torch.testing.assert_close(remote(X), local(X))
    assert counter.count_calls(clone, X) == (0, 1)
    handle.remove()
    assert counter.count_calls(remote, X) == (0, 1)
    with nn.modules.module.register_module_forward_pre_hook(lambda *_: None):
        assert counter.count_calls(remote, X) == (2, 0)
    setattr(remote, child, nn.Sequential(remote.get_submodule(child), nn.Tanh()))
    assert counter.count_calls(remote, X) == (2, 0)


def test_added_child_suspends_fusion(client, counter):
    remote, local, _ = make_pair(client, FUSED_MODULES["sequential"])
    for model in remote, local:
        model.append(nn.Softmax(-1))
    with torch.no_grad():
        torch.testing.assert_close(remote(X), local(X))
    del remote[3]
    assert counter.count_calls(remote, X) == (0, 1)


class OptionalResidualMlp(Mlp):
    has_residual = False

    def forward(self, x):
        return super().forward(x) + x if self.has_residual else super().forward(x)


@pytest.mark.parametrize(
    "make_module, child, name, value",
    [
        (OptionalResidualMlp, "", "has_residual", True),
        (FUSED_MODULES["clamped"], "", "swiglu_limit", 0.1),
        (FUSED_MODULES["sequential"], "1", "approximate", "tanh"),
        (Mlp, "", "compute", compute_clamped),
    ],
)
def test_changed_attribute_suspends_fusion(client, counter, make_module, child, name, value):
    remote, local, _ = make_pair(client, make_module)
    initial_value = getattr(remote.get_submodule(child), name)
    for model in remote, local:
        setattr(model.get_submodule(child), name, value)
    assert counter.count_calls(remote, X) == (2, 0)
    with torch.no_grad():
        torch.testing.assert_close(remote(X), local(X))
    setattr(remote.get_submodule(child), name, initial_value)
    remote.unused_attribute = 1
    assert counter.count_calls(remote, X) == (0, 1)


SIDE_EFFECTS = {
    "add": lambda m, hidden: setattr(m, "last_hidden", hidden),
    "rebind": lambda m, _: setattr(m, "call_count", m.call_count + 1),
    "list": lambda m, hidden: m.history.append(hidden),
    "set": lambda m, hidden: m.widths.add(hidden.shape[-1]),
    "nested": lambda m, hidden: m.records["hidden"].append(hidden),
    "tensor": lambda m, hidden: m.total.add_(hidden.abs().sum()),
    "child": lambda m, hidden: setattr(m.act_fn, "last_hidden", hidden),
}


@pytest.mark.parametrize("name", SIDE_EFFECTS)
def test_side_effect_prevents_fusion_and_probe_leaves_no_state(client, name):
    def compute(m, x):
        hidden = m.compute_hidden(x)
        SIDE_EFFECTS[name](m, hidden)
        return m.down_proj(hidden)

    def make_module():
        m = Mlp(compute)
        m.call_count, m.history, m.widths = 0, [], set()
        m.records, m.total = {"hidden": []}, torch.zeros(())
        return m

    def get_state(m):
        last_values = [getattr(item, "last_hidden", None) for item in (m, m.act_fn)]
        return m.call_count, m.history, [*m.widths], m.records, m.total, last_values

    remote, local, report = make_pair(client, make_module)
    assert report.fused == []
    torch.testing.assert_close(get_state(remote), get_state(local))
    with torch.no_grad():
        torch.testing.assert_close(remote(X), local(X))
    torch.testing.assert_close(get_state(remote), get_state(local))


def test_dropout_suspends_fusion_in_training(client, counter):
    def make_module():
        return nn.Sequential(nn.Linear(64, 96), nn.GELU(), nn.Dropout(0.01), nn.Linear(96, 32))

    remote, _, _ = make_pair(client, make_module)
    assert counter.count_calls(remote.eval(), X) == (0, 1)
    remote[2].train()
    assert counter.count_calls(remote, X) == (2, 0)


def test_biases_stay_trainable(client):
    remote, local, _ = make_pair(client, FUSED_MODULES["biases"])
    for model in remote, local:
        model(X).square().mean().backward()
        biases = [p for name, p in model.named_parameters() if name.endswith("bias")]
        torch.optim.SGD(biases, lr=10).step()
    with torch.no_grad():
        torch.testing.assert_close(remote(X), local(X))


def test_partly_offloaded_module_is_fused_once_complete(client, counter):
    remote, _, report = make_pair(client, Mlp, exclude="down_proj")
    assert report.fused == [] and counter.count_calls(remote, X) == (1, 0)
    assert offload(remote, client, "block_fp8").fused == [""]
    assert counter.count_calls(remote, X) == (0, 1)


@pytest.mark.slow
def test_compiled_module_is_fused_only_without_gradients(client, counter):
    remote, local, _ = make_pair(client, Mlp)
    compiled, x = torch.compile(remote, backend="aot_eager", fullgraph=True), X.clone()
    assert counter.count_calls(compiled, x) == (0, 1)
    x.requires_grad_()
    torch.testing.assert_close(*(torch.autograd.grad(f(x).sum(), x) for f in (compiled, local)))
