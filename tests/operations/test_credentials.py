"""TLS, client certificates and tokens, through the commands and the Python SDK."""

import asyncio
import queue
import shutil
import subprocess
import time

import grpc
import numpy as np
import pytest

import narrowcast as nc
from narrowcast.v1 import narrowcast_pb2 as pb

WEIGHTS = np.random.default_rng(0).standard_normal((300, 256)).astype(np.float32)
SERVICE_PREFIX = "/narrowcast.v1.NarrowcastService/"
CLIENT_FLAGS = "--tls-ca ca.pem --client-cert client.pem --client-key client.key --token-file token"


def make_tls_flags(directory):
    return "--tls-cert", directory / "server.pem", "--tls-key", directory / "server.key"


def make_client_tls(directory, name="client", **overrides):
    files = {
        "ca": directory / "ca.pem",
        "cert": directory / f"{name}.pem",
        "key": directory / f"{name}.key",
    }
    return nc.Tls(**files | overrides)


def can_connect(address, **credentials):
    try:
        with nc.connect(address, connect_timeout=0.1, **credentials):
            return True
    except nc.Error:
        return False


@pytest.fixture
def secure_server(start_server_with_metrics, pki_directory):
    return start_server_with_metrics(
        *make_tls_flags(pki_directory),
        "--client-ca",
        pki_directory / "ca.pem",
        "--token-file",
        pki_directory / "token",
    )


def test_python_clients_send_credentials_on_every_transport(
    secure_server, pki_directory, token, client
):
    quantized = client.quantize(WEIGHTS, "nvfp4")
    expected = client.linear(WEIGHTS[:2], quantized)
    with nc.connect(
        secure_server.address, token=token, tls=make_client_tls(pki_directory)
    ) as secure_client:
        assert np.array_equal(secure_client.quantize(WEIGHTS, "nvfp4").data, quantized.data)
        assert np.array_equal(
            secure_client.linear(WEIGHTS[:2], secure_client.load(quantized)), expected
        )
        assert secure_server.get_metrics()["narrowcast_regions"] > 0

    async def main():
        tls = make_client_tls(pki_directory, server_name="server.test")
        async with nc.connect_async(
            secure_server.address, token=token + "\r\n", tls=tls
        ) as secure_client:
            return await secure_client.linear(WEIGHTS[:2], await secure_client.load(quantized))

    assert np.array_equal(asyncio.run(main()), expected)
    assert not any(
        count
        for series, count in secure_server.get_metrics().items()
        if "UNAUTHENTICATED" in series
    )


def test_commands_send_credentials(secure_server, run_narrowcast):
    bench_command = ["bench", "linear bf16 block_fp8 64x64", "--seconds", "0.1"]
    for command in ["info"], ["conformance", "--filter", "refusal"], bench_command:
        result = run_narrowcast(*command, "--server", secure_server.address, *CLIENT_FLAGS.split())
        assert result.returncode == 0, result.stderr
    # The benchmark's calls use a call socket, whose ticket needs the credentials.
    for method in "CreateSocketTicket", "PlanarLinear":
        series = f'narrowcast_calls_total{{code="OK",method="{method}"}}'
        assert secure_server.get_metrics()[series] > 0
    assert (
        secure_server.get_metrics()["narrowcast_tls_expiry_timestamp_seconds"] > time.time() + 86400
    )


def test_authentication_errors_report_cause(secure_server, address, pki_directory, token):
    (pki_directory / "wrong").write_text("not-the-token-of-this-server")
    valid_options = {
        "address": secure_server.address,
        "token": token,
        "tls": make_client_tls(pki_directory),
    }
    no_certificate_flags = "--tls-ca ca.pem --token-file token"
    cases = [
        (
            "the token is wrong",
            CLIENT_FLAGS.replace("file token", "file wrong"),
            {"token": "not-the-token"},
        ),
        ("needs a token", CLIENT_FLAGS.removesuffix("--token-file token"), {"token": None}),
        (
            "client certificate that is unknown",
            no_certificate_flags + " --client-cert untrusted.pem --client-key untrusted.key",
            {"tls": make_client_tls(pki_directory, "untrusted")},
        ),
        ("needs a client certificate", no_certificate_flags, {"tls": pki_directory / "ca.pem"}),
        ("as a TLS port does on plaintext", "--token-file token", {"tls": None}),
        ("not trusted", "--tls-ca other.pem", {"tls": pki_directory / "other.pem"}),
        (
            "for another name",
            CLIENT_FLAGS + " --tls-server-name else.test",
            {"tls": make_client_tls(pki_directory, server_name="else.test")},
        ),
        ("does not use TLS", CLIENT_FLAGS, {"address": address}),
    ]
    processes = [
        subprocess.Popen(
            [
                "narrowcast",
                "info",
                "--server",
                (valid_options | option_overrides)["address"],
                *flags.split(),
            ],
            cwd=pki_directory,
            stderr=subprocess.PIPE,
            text=True,
        )
        for _, flags, option_overrides in cases
    ]

    async def connect(options):
        await nc.connect_async(**options, connect_timeout=0.2)

    for (cause, _, option_overrides), process in zip(cases, processes, strict=True):
        with pytest.raises(nc.Error, match=cause):
            nc.connect(**valid_options | option_overrides, connect_timeout=0.2)
        with pytest.raises(nc.Error, match=cause):
            asyncio.run(connect(valid_options | option_overrides))
        stderr = process.communicate(timeout=60)[1]
        assert process.returncode == 1 and cause in stderr and token not in stderr


def test_every_method_rejects_missing_token_before_first_message(start_server, pki_directory):
    paths = [
        SERVICE_PREFIX + method.name
        for method in pb.DESCRIPTOR.services_by_name["NarrowcastService"].methods
    ]
    paths += [
        f"/grpc.reflection.{version}.ServerReflection/ServerReflectionInfo"
        for version in ("v1", "v1alpha")
    ]
    with grpc.insecure_channel(
        start_server("--token-file", pki_directory / "token").address
    ) as channel:
        for path in paths:
            requests = queue.SimpleQueue()
            call = channel.stream_stream(path)(iter(requests.get, None), timeout=20)
            assert call.code() == grpc.StatusCode.UNAUTHENTICATED, path
            requests.put(None)


def test_reflection_requires_token_and_health_does_not(
    start_server, run_narrowcast, pki_directory, token
):
    address = start_server(
        *make_tls_flags(pki_directory), "--token-file", pki_directory / "token"
    ).address

    def run_grpcurl(*flags):
        command = ["grpcurl", "-cacert", pki_directory / "ca.pem", *flags, address, "describe"]
        return subprocess.run(command, capture_output=True, text=True, timeout=60)

    assert "needs a token" in run_grpcurl().stderr
    assert "rpc Quantize" in run_grpcurl("-H", f"authorization: bearer {token}").stdout
    assert run_narrowcast("health", "--server", address, "--tls-ca", "ca.pem").stdout == "SERVING\n"


@pytest.mark.parametrize(
    "encode",
    [
        lambda text: text.strip().encode(),
        lambda text: (text + "\n").replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    ],
    ids=["no newline", "BOM and CRLF", "UTF-16"],
)
def test_credential_files_accept_any_encoding(start_server, pki_directory, token, tmp_path, encode):
    for path in pki_directory.iterdir():
        (tmp_path / path.name).write_bytes(encode(path.read_text()))
    flags = "--client-ca", tmp_path / "ca.pem", "--token-file", tmp_path / "token"
    address = start_server(*make_tls_flags(tmp_path), *flags).address
    command = ["narrowcast", "info", "--server", address, *CLIENT_FLAGS.split()]
    subprocess.run(command, cwd=tmp_path, check=True, capture_output=True, timeout=60)
    assert can_connect(address, token=token, tls=make_client_tls(tmp_path))


def test_credentials_rotate_without_restart(
    start_server, pki_directory, token, tmp_path, wait_until
):
    live_directory = shutil.copytree(pki_directory, tmp_path / "live")
    flags = (
        "--client-ca",
        live_directory / "ca.pem",
        "--token-file",
        live_directory / "token",
        "--refresh-time",
        "0.05",
    )
    with (tmp_path / "log").open("w") as log:
        address = start_server(*make_tls_flags(live_directory), *flags, stderr=log).address
    old_credentials = {"token": token, "tls": make_client_tls(pki_directory)}
    new_credentials = {
        "token": token[::-1],
        "tls": make_client_tls(pki_directory, "untrusted", ca=pki_directory / "other.pem"),
    }

    with nc.connect(address, **old_credentials) as client:
        bank = client.load(client.quantize(WEIGHTS, "mxfp8"))
        shutil.copy(pki_directory / "untrusted.pem", live_directory / "server.pem")
        wait_until(lambda: "is not the key" in (tmp_path / "log").read_text())
        assert can_connect(address, **old_credentials)

        shutil.copy(pki_directory / "untrusted.key", live_directory / "server.key")
        shutil.copy(pki_directory / "other.pem", live_directory / "ca.pem")
        (live_directory / "token").write_text(f"{token[::-1]}\n{token}\n")
        wait_until(lambda: can_connect(address, **new_credentials))
        assert not can_connect(address, **old_credentials)
        # The open connection survives the rotation. This call opens a stream.
        client.linear(WEIGHTS[0], bank)

        (live_directory / "token").write_text(token[::-1])
        wait_until(lambda: not can_connect(address, **new_credentials | {"token": token}))
        with pytest.raises(nc.Error, match="the token is wrong"):
            client.linear(WEIGHTS[0], bank)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--listen [::ffff:127.0.0.1]:0 --token-file token", "read its traffic"),
        (
            "--listen [::ffff:127.0.0.1]:0 --tls-cert server.pem --tls-key server.key",
            "use the server",
        ),
        ("--tls-cert server.pem", "go together"),
        ("--client-ca ca.pem", "needs --tls-cert"),
        ("--tls-cert server.pem --tls-key client.key", "is not the key"),
        ("--tls-cert server.key --tls-key server.key", "no certificate"),
        ("--tls-cert server.pem --tls-key server.pem", "no private key"),
        ("--token-file absent", "No such file"),
        ("--token-file .", "Is a directory"),
        ("--token-file /dev/null", "holds no token"),
        ("--token-file /dev/zero", "too large"),
        ("--token-file server.key", "one token a line"),
    ],
)
def test_serve_rejects_unsafe_or_invalid_credentials(run_narrowcast, flags, cause):
    result = run_narrowcast("serve", *flags.split(), LISTEN="127.0.0.1:0")
    assert (result.returncode, result.stdout) == (2, "") and cause in result.stderr


def test_plaintext_token_requires_insecure(start_server, run_narrowcast, pki_directory, token):
    # A loopback address that neither the client nor the server recognizes as loopback.
    server = start_server("--token-file", pki_directory / "token")
    address = server.address.replace("127.0.0.1", "[::ffff:127.0.0.1]")
    assert "travel in plaintext" in run_narrowcast("info", "--server", address, TOKEN=token).stderr
    assert run_narrowcast("info", "--server", address, "--insecure", TOKEN=token).returncode == 0
    with pytest.raises(nc.Error, match="travel in plaintext"):
        nc.connect(address, token=token)
    assert can_connect(address, token=token, insecure=True)


def test_environment_token_is_never_printed(
    start_server, run_narrowcast, token, monkeypatch, capfd
):
    monkeypatch.setenv("NARROWCAST_TOKEN", token)
    address = start_server().address
    assert can_connect(address, token=token) and not can_connect(address, token=token + "x")
    # An embedded server ignores the variable.
    assert can_connect(None) and run_narrowcast("info").returncode == 0
    assert token not in run_narrowcast("serve", "--help").stdout + capfd.readouterr().err
    stderr = run_narrowcast("serve", TOKEN="hunter2", LISTEN="127.0.0.1:0").stderr
    assert "at least 16" in stderr and "hunter2" not in stderr
