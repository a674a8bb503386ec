"""When calls use shared memory, and that it changes no result."""

import asyncio
import contextlib
import os
import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest
from sdk_helpers import (
    FORMATS,
    dump_planes,
    expect_invalid_argument,
    get_error_code,
    list_regions,
    make_normal,
    run_mock_server,
    run_python,
    suspend_server,
    wait_until,
)

import narrowcast as nc
from narrowcast._transport import buffer_pool
from narrowcast.v1 import narrowcast_pb2 as pb

W = make_normal(256, 1024)


def find_region_inode(array):
    inodes = (inode for span, inode in list_regions().items() if array.ctypes.data in span)
    return next(inodes, None)


@pytest.fixture
def shared_client(address):
    with nc.connect(address) as client:
        yield client


@pytest.fixture
def inline_client(address):
    with nc.connect(address, shared_memory=False) as client:
        yield client


@contextlib.contextmanager
def run_proxy(info, target):
    """Responds to GetInfo with `info`, and forwards each Cast to `target`."""
    channel = grpc.insecure_channel(target, [("grpc.enable_http_proxy", 0)])
    service = "narrowcast.v1.NarrowcastService"
    error_codes = []

    def forward_cast(request, context):
        try:
            return channel.unary_unary(f"/{service}/Cast")(request)
        except grpc.RpcError as error:
            error_codes.append(error.code())
            context.abort(error.code(), error.details())

    methods = {"Cast": forward_cast, "GetInfo": lambda request, context: info.SerializeToString()}
    handlers = {
        name: grpc.unary_unary_rpc_method_handler(handler) for name, handler in methods.items()
    }
    with channel, run_mock_server(handlers) as address:
        yield address, error_codes


def test_only_large_calls_use_regions(shared_client):
    assert np.array_equal(shared_client.cast(W[0], "f64"), W[0])
    assert shared_client.traffic == nc.Traffic(message_bytes=3 * W[0].nbytes, socket_calls=1)
    assert np.array_equal(shared_client.cast(W, "f64"), W)
    assert shared_client.traffic == nc.Traffic(
        3 * W[0].nbytes, W.nbytes, 2 * W.nbytes, socket_calls=1
    )


def test_client_or_server_can_disable_regions(inline_client, start_server):
    with nc.connect(start_server("--no-shared-memory").address) as unshared_client:
        for client in inline_client, unshared_client:
            w = client.empty(W.shape)
            w[...] = W
            y = client.cast(w, "f64")
            assert np.array_equal(y, W) and not find_region_inode(y) and not find_region_inode(w)
            assert client.traffic == nc.Traffic(message_bytes=3 * W.nbytes)


def test_tensors_in_regions_are_used_in_place(shared_client, inline_client):
    w = shared_client.empty((2048, 2048), "bf16")
    w[...] = np.resize(W, w.shape)
    q = shared_client.quantize(w, "mxfp8")
    dequantized = shared_client.dequantize(q)
    quantized_bytes = q.data.nbytes + q.scales.nbytes
    assert shared_client.traffic == nc.Traffic(
        in_place_bytes=w.nbytes + 2 * quantized_bytes + dequantized.nbytes
    )
    assert dump_planes(q) == dump_planes(inline_client.quantize(w, "mxfp8"))
    assert np.array_equal(dequantized, inline_client.dequantize(q))


def test_cast_accepts_unaligned_and_strided_region_views(shared_client):
    memory = shared_client.empty((W.nbytes + 1,), "u8")
    w = memory[1:].view(np.float32).reshape(W.shape)
    w[...] = W
    assert (
        np.array_equal(shared_client.cast(w[3:], "f64"), W[3:])
        and shared_client.traffic.staged_bytes == 0
    )
    for view in w[::-1], w.T, w[:, ::2], w.view(">i4"):
        assert np.array_equal(shared_client.cast(view, "f64"), view)


def test_empty_validates_arguments_and_limits_region_count(shared_client):
    assert [shared_client.empty(shape, "f16").shape for shape in ((), (0, 3))] == [(), (0, 3)]
    assert "shape" in expect_invalid_argument(shared_client.empty, (-1, 4)).message
    assert "shape" in expect_invalid_argument(shared_client.empty, (2**40, 2**40)).message
    assert "dtype" in expect_invalid_argument(shared_client.empty, (4,), "fp8").message
    arrays = [shared_client.empty((1 << 16,)) for _ in range(70)]
    assert 0 < sum(map(bool, map(find_region_inode, arrays))) < len(arrays)


@pytest.mark.parametrize("piece_bytes", [None, 100_000])
@pytest.mark.parametrize("format", FORMATS)
def test_regions_preserve_output_bytes(address, inline_client, format, piece_bytes):
    w = make_normal(2, 130, 1024)[:, ::-1]
    has_fixed_block = format in ("fp4_planar", "mxfp8", "nvfp4")
    with nc.connect(address, piece_bytes=piece_bytes) as shared_client:
        for block in [None] if has_fixed_block else [None, (1, 1), (2**31 - 1, 1)]:
            q = inline_client.quantize(w, format, block=block)
            assert dump_planes(shared_client.quantize(w, format, block=block)) == dump_planes(q)
            scales_only_result = shared_client.quantize(w, format, block=block, scales_only=True)
            assert dump_planes(scales_only_result)[1:] == dump_planes(q)[1:]
            explicit_scales = {
                "block": block,
                "scales": scales_only_result.scales,
                "global_scale": scales_only_result.global_scale,
            }
            assert dump_planes(shared_client.quantize(w, format, **explicit_scales)) == dump_planes(
                q
            )
            assert shared_client.dequantize(q).tobytes() == inline_client.dequantize(q).tobytes()
        assert shared_client.traffic.in_place_bytes > 0


@pytest.mark.parametrize("piece_bytes", [None, 300_000])
def test_regions_preserve_linear_outputs_and_errors(address, inline_client, piece_bytes):
    q = inline_client.quantize(make_normal(3, 128, 1024), "nvfp4")
    options = {"bias": make_normal(3, 128), "experts": np.arange(512).reshape(256, 2) % 3}
    with_nans = W.copy()
    with_nans[200, 1] = with_nans[100, 5] = np.nan
    with nc.connect(address, piece_bytes=piece_bytes) as shared_client:
        y = inline_client.linear(W, q, **options)
        bank = shared_client.load(q)
        shared_client.drop(bank)
        for weights in bank, q:
            assert shared_client.linear(W, weights, **options).tobytes() == y.tobytes()
        assert shared_client.traffic.in_place_bytes == 2 * y.nbytes
        error = expect_invalid_argument(shared_client.quantize, with_nans, "block_fp8")
        assert (
            error.message
            == expect_invalid_argument(inline_client.quantize, with_nans, "block_fp8").message
        )
        assert error.index == 100 * 1024 + 5


def test_released_output_buffer_is_reused(shared_client, inline_client):
    assert len({find_region_inode(shared_client.cast(W, "f64")) for _ in range(5)} - {None}) == 1
    inline_client.cast(W, "f64").fill(7)
    _, memory = inline_client._async_client._dispatcher.region_pool.private_outputs.acquire(
        2 * W.nbytes
    )
    assert (memory.view(np.float64) == 7).all()


@pytest.mark.parametrize("eviction_age", [0, 1000])
def test_referenced_output_is_not_overwritten(
    shared_client, inline_client, monkeypatch, eviction_age
):
    monkeypatch.setattr(buffer_pool, "_EVICTION_AGE_SECONDS", eviction_age)
    for client in shared_client, inline_client:
        descriptor_count = len(os.listdir("/proc/self/fd"))
        views = [memoryview(client.cast(W + i, "f64")[-1]) for i in range(60)]
        assert len(os.listdir("/proc/self/fd")) - descriptor_count < 40
        client.close()
        assert all(np.array_equal(view, W[-1] + i) for i, view in enumerate(views))


def test_input_in_evicted_region_is_staged(shared_client, monkeypatch):
    monkeypatch.setattr(buffer_pool, "_EVICTION_AGE_SECONDS", 0)
    results = [shared_client.cast(W, "f64") for _ in range(buffer_pool._MAX_BUFFERS)]
    assert np.array_equal(shared_client.cast(results[0], "f32"), W)
    assert shared_client.traffic.message_bytes == 0


def test_concurrent_threads_get_separate_outputs(shared_client):
    with ThreadPoolExecutor(20) as pool:
        assert all(
            pool.map(lambda i: np.array_equal(shared_client.cast(W + i, "f64"), W + i), range(80))
        )
    assert shared_client.traffic.in_place_bytes > 0


def test_timeout_retires_regions(start_server):
    server = start_server()
    with nc.connect(server.address) as client:
        first_inode = find_region_inode(client.cast(W, "f64"))
        suspend_server(server)
        assert (
            get_error_code(client.cast, -W, "f64", timeout=0.1) == grpc.StatusCode.DEADLINE_EXCEEDED
        )
        server.process.send_signal(signal.SIGCONT)
        y = client.cast(W, "f64")
        assert find_region_inode(y) not in (first_inode, None)
        wait_until(lambda: first_inode not in list_regions(server.process.pid).values())
        assert np.array_equal(y, W)


def test_async_cancellation_retires_regions(address):
    async def run_checks():
        async with nc.connect_async(address) as client:
            first_inode = find_region_inode(await client.cast(W, "f64"))
            task = asyncio.create_task(client.cast(-W, "f64"))
            await asyncio.sleep(0)
            task.cancel()
            with pytest.raises(asyncio.CancelledError):
                await task
            results = await asyncio.gather(*(client.cast(W + i, "f64") for i in range(6)))
            for i, y in enumerate(results):
                assert np.array_equal(y, W + i) and find_region_inode(y) not in (first_inode, None)

    asyncio.run(run_checks())


def test_server_unmaps_released_regions(start_server):
    server = start_server()
    with nc.connect(server.address) as client:
        w = client.empty(W.shape)
        w[...] = W
        y, inode = client.cast(w, "f64"), find_region_inode(w)
        assert inode in list_regions(server.process.pid).values()
        del w
        wait_until(lambda: inode not in list_regions(server.process.pid).values())
    wait_until(lambda: not list_regions(server.process.pid))
    assert np.array_equal(y, W)


def test_regions_are_registered_again_after_restart(start_server):
    server = start_server()
    with nc.connect(server.address, connect_timeout=30) as client:
        w = client.empty(W.shape)
        w[...] = W
        client.cast(w, "f64")
        server.stop()
        server.start()

        def is_cast_in_place():
            before = client.traffic.in_place_bytes
            assert np.array_equal(client.cast(w, "f64"), W)
            return client.traffic.in_place_bytes - before == 3 * W.nbytes

        wait_until(is_cast_in_place)


def test_expired_regions_are_registered_again_before_use(shared_client):
    w = shared_client.empty(W.shape)
    w[...] = W
    shared_client.cast(w, "f64")
    # After this shutdown the server closes the connection, as it does for an idle region.
    for region in shared_client._async_client._dispatcher.region_pool._regions:
        with socket.socket(fileno=os.dup(region._socket_fd)) as connection:
            connection.shutdown(socket.SHUT_WR)
            connection.settimeout(20)
            assert connection.recv(1) == b""
    assert np.array_equal(shared_client.cast(w, "f64"), W)
    assert shared_client.traffic == nc.Traffic(in_place_bytes=6 * W.nbytes)


def test_calls_succeed_after_regions_and_streams_expire(start_server):
    server = start_server("--stall-time", "0.5")
    with nc.connect(server.address) as client:
        bank = client.load(client.quantize(W[:8], "mxfp8"))
        expected = client.linear(W[0], bank)
        assert np.array_equal(client.cast(W, "f64"), W)
        wait_until(lambda: not list_regions(server.process.pid))
        before = client.traffic
        assert np.array_equal(client.cast(W, "f64"), W)
        assert client.traffic.in_place_bytes == before.in_place_bytes + 2 * W.nbytes
        for _ in range(2):
            assert np.array_equal(client.linear(W[0], bank), expected)
        assert client.traffic.streamed_calls > before.streamed_calls


@pytest.mark.parametrize("cause", ["other_replica", "other_host", "wrong_key"])
def test_call_falls_back_to_inline_payloads(client, start_server, cause):
    info = pb.GetInfoResponse.FromString(client.info.SerializeToString())
    if cause == "other_host":
        info.region_socket = f"narrowcast-{os.urandom(16).hex()}"
    elif cause == "wrong_key":
        info.region_key = "wrong"
    with (
        run_proxy(info, start_server().address) as (address, error_codes),
        nc.connect(address) as proxied,
    ):
        assert np.array_equal(proxied.cast(W, "f64"), W)
        assert proxied.traffic == nc.Traffic(message_bytes=3 * W.nbytes)
    assert error_codes == [grpc.StatusCode.FAILED_PRECONDITION] * (cause == "other_replica")


def test_cast_succeeds_with_low_region_memory(start_server):
    flags = "--max-message", "1MiB", "--work-memory", "8MiB"
    with nc.connect(start_server(*flags).address) as client:
        w = client.empty((8, *W.shape))
        w[...] = W
        for x in w, W, W[:100]:
            assert np.array_equal(client.cast(x, "f64"), x)
        assert client.traffic.in_place_bytes > 0


FORK_SCRIPT = """
import os, sys, numpy as np, narrowcast as nc
with nc.connect(sys.argv[1]) as client:
    w = client.empty((1 << 18,))
    w[...] = 1
    released, retained = client.cast(w, "f64"), client.cast(w, "f64")
    assert client.traffic.staged_bytes == client.traffic.message_bytes == 0
    read_fd, write_fd = os.pipe()
    if os.fork() == 0:
        os.read(read_fd, 1)
        print("child", w.max(), released.max(), retained.max(), flush=True)
        retained[...] = 9
        client.close()
        os._exit(0)
    del released
    w[...] = 2
    later = [client.cast(w, "f64") for _ in range(3)]
    os.write(write_fd, b".")
    os.wait()
    print("parent", retained.max(), np.min(later), client.cast(retained, "i8").max())
"""


def test_fork_isolates_parent_and_child_arrays(address):
    process = run_python(FORK_SCRIPT, address)
    assert process.stdout.splitlines() == ["child 1.0 1.0 1.0", "parent 1.0 2.0 1"], process.stderr
