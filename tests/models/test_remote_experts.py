"""RemoteExperts, on a small module with the interface of transformers' experts."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional

import narrowcast as nc
from narrowcast.torch import RemoteExperts, offload

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.*deprecated")


def apply_swiglu(gate_up):
    gate, up = gate_up.chunk(2, -1)
    return functional.silu(gate) * up


class Experts(nn.Module):
    def __init__(self, compute_hidden=apply_swiglu, up_name="gate_up_proj", width=64):
        super().__init__()
        self.compute_hidden, self.up_name, self.limit = compute_hidden, up_name, 1.5
        rows = 64 if up_name == "gate_up_proj" else 32
        self.register_parameter(up_name, nn.Parameter(torch.randn(5, rows, width) / 8))
        self.down_proj = nn.Parameter(torch.randn(5, width, 32) / 8)

    def forward(self, x, indices, weights):
        projected = torch.einsum("mi,mkoi->mko", x, getattr(self, self.up_name)[indices])
        terms = torch.einsum(
            "mki,mkoi->mko", self.compute_hidden(projected), self.down_proj[indices]
        )
        return (terms * weights[..., None]).sum(1)


class ScaledExperts(Experts):
    def forward(self, x, indices, weights):
        return super().forward(x, indices, weights * (1 + 0.01 * (indices == 4)))


class Block(nn.Module):
    def __init__(self, experts):
        super().__init__()
        self.experts, self.proj = experts, nn.Linear(64, 64)

    def forward(self, x):
        weights, indices = x[:, :5].softmax(-1).topk(2)
        return self.experts(x, indices=indices, weights=weights)


@pytest.fixture
def make_blocks(client):
    torch.manual_seed(0)

    def make_remote_and_local(*arguments):
        local = Block(Experts(*arguments))
        remote = copy.deepcopy(local)
        assert offload(remote, client, "nvfp4").moved == ["experts", "proj"]
        local.load_state_dict(remote.state_dict())
        return remote, local

    return make_remote_and_local


def apply_clamped_swiglu(gate_up):
    gate, up = gate_up.chunk(2, -1)
    return functional.silu(gate.clamp(max=1.5)) * up.clamp(-1.5, 1.5)


SUPPORTED_EXPERTS = {
    "clamped": (apply_clamped_swiglu,),
    "interleaved": (lambda p: functional.silu(p[..., ::2]) * p[..., 1::2],),
    "gelu": (lambda p: functional.gelu(p.chunk(2, -1)[0]) * p.chunk(2, -1)[1],),
    "gelu_tanh": (lambda p: functional.gelu(p, approximate="tanh"), "up_proj"),
    "relu2": (lambda p: p.relu() ** 2, "up_proj"),
}
UNSUPPORTED_EXPERTS = {
    "swapped": lambda: Experts(lambda p: apply_swiglu(p.roll(p.shape[-1] // 2, -1))),
    "relu": lambda: Experts(torch.relu, "up_proj"),
    "clamped_at_100": lambda: Experts(lambda p: apply_swiglu(p.clamp(max=100))),
    "one_expert_scaled": ScaledExperts,
}


@pytest.mark.parametrize("name", SUPPORTED_EXPERTS)
def test_forward_matches_dequantized_module_with_and_without_gradients(make_blocks, name):
    remote, local = make_blocks(*SUPPORTED_EXPERTS[name])
    x = 2 * torch.randn(7, 64)
    for operand in x, x.clone().requires_grad_():
        torch.testing.assert_close(remote(operand), local(operand), rtol=1e-5, atol=1e-5)
        assert remote(operand[:0]).shape == (0, 64)


@pytest.mark.parametrize("name", UNSUPPORTED_EXPERTS)
def test_offload_skips_experts_with_other_formula(client, name):
    report = offload(Block(UNSUPPORTED_EXPERTS[name]()), client, "nvfp4")
    assert report.moved == ["proj"] and "matches no formula" in report.skipped["experts"]
    assert report.local["experts.down_proj"] == report.skipped["experts"]


def test_offload_skips_experts_that_it_would_change(client):
    hooked, extended = Experts(), Experts()
    hooked.register_forward_hook(lambda *_: None)
    extended.scale = nn.Parameter(torch.ones(5))
    for experts, cause in (hooked, "hooks"), (extended, "scale"), (Experts(width=40), "multiple"):
        assert cause in offload(Block(experts), client, "nvfp4").skipped["experts"]


@pytest.mark.parametrize("requires_grad", [False, True])
def test_index_minus_one_is_skipped_and_other_indices_are_checked(make_blocks, requires_grad):
    remote, local = make_blocks()
    x, weights = torch.randn(2, 64, requires_grad=requires_grad), torch.rand(2, 2)
    indices = torch.tensor([[-1, 3], [-1, -1]])
    expected = local.experts(x, indices, weights * (indices >= 0))
    torch.testing.assert_close(remote.experts(x, indices, weights), expected)
    with pytest.raises(nc.Error, match="experts"):
        remote.experts(x, indices + 2, weights)


def test_weights_are_readable_and_frozen(make_blocks):
    remote, local = make_blocks()
    assert isinstance(remote.experts, RemoteExperts) and remote.experts.limit == 1.5
    assert torch.equal(remote.experts.gate_up_proj, local.experts.gate_up_proj)
    assert remote.half().experts.down_proj.dtype == torch.float16
    for statement in [
        "experts.down_proj.data[0] += 1",
        "experts.down_proj = None",
        "experts.state_dict()['gate_up_proj'].zero_()",
    ]:
        with pytest.raises(nc.Error, match="RemoteExperts.*before offload"):
            exec(statement, {"experts": remote.experts})
    remote.load_state_dict(local.state_dict())
    local.experts.down_proj.data[4, 0, 0] += 1
    with pytest.raises(RuntimeError, match="experts.down_proj differs"):
        remote.load_state_dict(local.state_dict())


CAPTURE_FUNCTIONS = {
    "compile": lambda model, x: torch.compile(model, backend="aot_eager", fullgraph=True),
    "jit.trace": torch.jit.trace,
    "export": lambda model, x: torch.export.export(model, (x,)).module(),
}


@pytest.mark.parametrize("method", CAPTURE_FUNCTIONS)
def test_captured_graph_computes_outputs_and_gradients(make_blocks, method):
    remote, local = make_blocks()
    example, x = torch.randn(2, 4, 64)
    with torch.no_grad():
        graph = CAPTURE_FUNCTIONS[method](remote, example)
        torch.testing.assert_close(graph(x), local(x))
    x = x.clone().requires_grad_()
    torch.testing.assert_close(*(torch.autograd.grad(f(x).sum(), x) for f in (graph, local)))


def test_experts_work_after_server_restart(start_server):
    server, x, model = start_server(), torch.randn(3, 64), Block(Experts())
    with nc.connect(server.address, connect_timeout=30) as client:
        offload(model, client, "nvfp4")
        y = model(x)
        server.stop()
        server.start()
        assert torch.equal(model(x), y)
