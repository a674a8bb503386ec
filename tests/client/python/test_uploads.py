"""Bank uploads over a link with latency, which use several streams."""

import re
import runpy
import subprocess
import urllib.request
from pathlib import Path

import numpy as np
import pytest
from sdk_helpers import connect_as, make_normal, parametrize_client_kinds

from narrowcast._transport.connection import Connection

PROXY_PATH = Path(__file__).parents[3] / "bench/transport/delay_proxy.py"
start_delay_proxy = runpy.run_path(str(PROXY_PATH))["start_delay_proxy"]


@parametrize_client_kinds
@pytest.mark.parametrize("has_failure", [False, True])
def test_shares_upload_whole_bank(client, start_server, monkeypatch, kind, has_failure):
    q, row = client.quantize(make_normal(1901, 3136), "nvfp4"), make_normal(3136)
    upload_shares = Connection.upload_shares

    def omit_share(self, context, shares):
        return upload_shares(self, context, list(shares)[1:])

    if has_failure:
        monkeypatch.setattr(Connection, "upload_shares", omit_share)
    else:
        monkeypatch.delattr(Connection, "upload")
    with (
        start_delay_proxy(start_server().address, 0.004) as address,
        connect_as(kind, address) as (remote_client, complete),
    ):
        y = complete(remote_client.linear(row, complete(remote_client.load(q))))
    monkeypatch.undo()
    assert np.array_equal(y, client.linear(row, q))


def test_cpp_sdk_uploads_in_shares(start_server):
    server = start_server("--metrics", "127.0.0.1:0")
    metrics_address = server.process.stdout.readline().split()[-1]
    with start_delay_proxy(server.address, 0.004) as address:
        case = "linear bf16 nvfp4 1901x3136"  # Its 3.2 MiB make three shares.
        command = ["narrowcast", "bench", "--server", address, "--seconds", "0.01", case]
        subprocess.run(command, check=True, capture_output=True, timeout=60)
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(f"http://{metrics_address}/metrics", timeout=30) as response:
        pattern = r'calls_total\{(?=.*"LoadBank").*"OK".*\} (\d+)'
        assert re.findall(pattern, response.read().decode()) == ["3"]
