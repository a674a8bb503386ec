"""Client.mlp: its formula, its transfer paths, resident biases and routing to one replica."""

import contextlib
import itertools
import zlib
from concurrent.futures import ThreadPoolExecutor

import grpc
import ml_dtypes
import numpy as np
import pytest
from sdk_helpers import connect_as, expect_invalid_argument, make_normal, parametrize_client_kinds

import narrowcast as nc

ROW_COUNT, WIDTH, HIDDEN, EXPERT_COUNT = 600, 64, 32, 4
X = make_normal(ROW_COUNT, WIDTH, seed=1)
EXPERTS = np.random.default_rng(2).integers(-1, EXPERT_COUNT, (ROW_COUNT, 2))
ROUTING_WEIGHTS = make_normal(ROW_COUNT, 2, seed=3)
GATE_UP_BIAS = make_normal(EXPERT_COUNT, 2 * HIDDEN, seed=4)
DOWN_BIAS = make_normal(EXPERT_COUNT, WIDTH, seed=5)
SETTINGS = {"interleaved": True, "alpha": 1.702, "up_offset": 1, "limit": 7}


@pytest.fixture(scope="module")
def weights(client):
    gate_up = client.quantize(make_normal(EXPERT_COUNT, 2 * HIDDEN, WIDTH, seed=6), "nvfp4")
    return gate_up, client.quantize(make_normal(EXPERT_COUNT, WIDTH, HIDDEN, seed=7), "mxfp8")


@pytest.fixture(scope="module")
def block(client, weights):
    banks = dict(zip(("gate_up", "down"), map(client.load, weights), strict=True))
    return {**banks, "gate_up_bias": GATE_UP_BIAS, "down_bias": DOWN_BIAS, **SETTINGS}


def run_rows(client, block, row_count):
    routing = {"experts": EXPERTS[:row_count], "routing_weights": ROUTING_WEIGHTS[:row_count]}
    return client.mlp(X[:row_count], **routing, **block)


def test_experts_match_formula(client, weights, block):
    gate_up, down = (client.dequantize(q).astype(np.float64)[EXPERTS] for q in weights)
    projection = np.einsum("mkoi,mi->mko", gate_up, X) + GATE_UP_BIAS[EXPERTS]
    gate, up = np.minimum(projection[..., ::2], 7), np.clip(projection[..., 1::2], -7, 7)
    hidden = gate / (1 + np.exp(-1.702 * gate)) * (up + 1)
    terms = np.einsum("mkoi,mki->mko", down, hidden) + DOWN_BIAS[EXPERTS]
    expected = np.einsum("mko,mk->mo", terms, ROUTING_WEIGHTS * (EXPERTS >= 0))
    np.testing.assert_allclose(run_rows(client, block, ROW_COUNT), expected, atol=2e-3)


def test_dense_block_keeps_leading_axes_and_fills_out(client):
    gate, up = (client.load(client.quantize(X[i : i + HIDDEN], "mxfp8")) for i in (0, 100))
    down = client.load(client.quantize(make_normal(8, HIDDEN), "mxfp8"))
    x = X[:6].reshape(2, 3, WIDTH)
    hidden = np.maximum(client.linear(x, gate), 0) ** 2 * client.linear(x, up)
    block = {"gate": gate, "up": up, "down": down, "activation": "relu2"}
    out = np.zeros((2, 3, 8), np.float32)
    assert client.mlp(x, **block, out=out) is out
    np.testing.assert_allclose(out, client.linear(hidden, down), rtol=1e-4, atol=0.1)
    assert np.array_equal(client.mlp(x, **block, dtype="bf16"), out.astype(ml_dtypes.bfloat16))
    assert client.mlp(x[:0], **block).shape == (0, 3, 8)
    assert "out must be" in expect_invalid_argument(client.mlp, x, **block, out=out[0]).message


@parametrize_client_kinds
@pytest.mark.parametrize(
    ("options", "row_count", "counter"),
    [
        ({}, 2, "socket_calls"),
        ({}, 200, "socket_calls"),
        ({"shared_memory": False}, 2, "streamed_calls"),
        ({"shared_memory": False, "piece_bytes": 4096}, 50, "message_bytes"),
        ({"piece_bytes": 200_000}, ROW_COUNT, "in_place_bytes"),
    ],
)
def test_every_path_gives_same_bytes(client, address, block, kind, options, row_count, counter):
    expected = run_rows(client, block, ROW_COUNT)[:row_count]
    with connect_as(kind, address, **options) as (other_client, complete):
        for _ in range(2):
            assert np.array_equal(complete(run_rows(other_client, block, row_count)), expected)
        assert getattr(other_client.traffic, counter) >= 2


def test_repeated_call_is_not_confused_with_other_settings(client, block):
    variants = [{}, {"limit": 1}, {"interleaved": False}, {"down_bias": None}]
    variants.append({"gate_up_bias": None})  # Its arrays have the shapes of the previous variant's.
    expected = [run_rows(client, block | variant, ROW_COUNT)[:1] for variant in variants]
    for variant, y in [*zip(variants, expected, strict=True)] * 2:
        assert np.array_equal(run_rows(client, block | variant, 1), y)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"gate_up": None}, "mlp needs down with gate_up"),
        ({"down": X}, "down must be a Bank"),
        ({"experts": None}, "experts must be provided"),
        ({"experts": np.array([[0, EXPERT_COUNT]])}, "experts must be from -1 to 3"),
        ({"routing_weights": X[:1]}, "routing_weights needs the shape"),
        ({"activation": "tanh"}, "activation must be one of"),
        ({"alpha": "1"}, "alpha must be a number"),
        ({"down_bias": X[0]}, "down_bias needs the shape"),
    ],
)
def test_invalid_argument_names_field(client, block, arguments, message):
    for _ in range(2):
        call_arguments = {"experts": EXPERTS[:1]} | block | arguments
        assert message in expect_invalid_argument(client.mlp, X[:1], **call_arguments).message


@contextlib.contextmanager
def run_hashing_proxy(addresses, extra_metadata):
    """Yields the address of a proxy that selects a replica by the narrowcast-bank header."""
    channels, request_counter = list(map(grpc.insecure_channel, addresses)), itertools.count()

    class Handler(grpc.GenericRpcHandler):
        def service(self, details):
            key = dict(details.invocation_metadata).get("narrowcast-bank")
            index = zlib.crc32(key.encode()) if key else next(request_counter)
            stub = channels[index % len(channels)].stream_stream(details.method)

            def forward(requests, context):
                try:
                    yield from stub(requests, metadata=extra_metadata)
                except grpc.RpcError as error:
                    context.abort(error.code(), error.details())

            return grpc.stream_stream_rpc_method_handler(forward)

    server = grpc.server(ThreadPoolExecutor(16), [Handler()])
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    try:
        yield f"127.0.0.1:{port}"
    finally:
        server.stop(None).wait()
        for channel in channels:
            channel.close()


@pytest.mark.parametrize("metadata", [(("narrowcast-client", "proxy/1"),), ()])
def test_banks_of_several_replicas_are_reloaded_onto_one(
    client, start_server, weights, block, metadata
):
    servers = [start_server() for _ in range(2)]
    expected = run_rows(client, block, 3)
    with (
        run_hashing_proxy([server.address for server in servers], metadata) as address,
        nc.connect(address) as proxy_client,
        nc.connect(servers[0].address) as first_client,
        nc.connect(servers[1].address) as second_client,
    ):
        # The CRC-32 of "d" is even, and that of "a" is odd.
        operands = {"gate_up": (weights[0], "a"), "down": (weights[1], "d")}
        operands |= {"gate_up_bias": (GATE_UP_BIAS, "\N{EM DASH}"), "down_bias": (DOWN_BIAS, "d")}
        banks = {name: proxy_client.load(q, affinity=key) for name, (q, key) in operands.items()}
        assert banks["down"] in first_client.banks()
        assert banks["down"] not in second_client.banks()
        for _ in range(2):
            for _ in range(3):
                assert np.array_equal(run_rows(proxy_client, SETTINGS | banks, 3), expected)
            assert set(second_client.banks()) == set(banks.values())
            for bank in banks.values():
                second_client.drop(bank)
