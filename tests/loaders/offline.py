"""Keeps the loaders off the network and out of the user's caches.

Import this module before any of them.
"""

import os
import sys
import tempfile

CACHE_DIRECTORY = tempfile.TemporaryDirectory()
os.environ.update(
    DO_NOT_TRACK="1",
    GLOO_SOCKET_IFNAME="lo",
    HF_HUB_DISABLE_PROGRESS_BARS="1",
    HF_HUB_OFFLINE="1",
    SGLANG_CACHE_DIR=CACHE_DIRECTORY.name,
    SGLANG_HOST_IP="127.0.0.1",
    TQDM_DISABLE="1",
    VLLM_CACHE_ROOT=CACHE_DIRECTORY.name,
    VLLM_HOST_IP="127.0.0.1",
    VLLM_NO_USAGE_STATS="1",
)
LOOPBACK_HOSTS = (None, "", "localhost", "127.0.0.1", "::1")


def reject_remote_host(event, arguments):
    if event == "socket.getaddrinfo":
        host = arguments[0]
    elif event in ("socket.connect", "socket.sendto") and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    else:
        return
    if host not in LOOPBACK_HOSTS:
        raise RuntimeError(f"a loader called {event} with host={host!r}; these tests are offline")


sys.addaudithook(reject_remote_host)
