"""A loopback TCP proxy that adds latency without limiting the bandwidth."""

import contextlib
import queue
import socket
import threading
import time
from collections.abc import Iterator

_READ_BYTES = 1 << 20


def _forward_with_delay(source: socket.socket, destination: socket.socket, seconds: float) -> None:
    """Starts threads that forward one direction of a connection until it ends."""
    segments: queue.SimpleQueue[tuple[float, bytes] | None] = queue.SimpleQueue()

    def read_segments() -> None:
        with contextlib.suppress(OSError):
            while data := source.recv(_READ_BYTES):
                segments.put((time.monotonic() + seconds, data))
        segments.put(None)

    def write_segments() -> None:
        with contextlib.suppress(OSError):
            for due_time, data in iter(segments.get, None):
                if (delay := due_time - time.monotonic()) > 0:
                    time.sleep(delay)
                destination.sendall(data)
            destination.shutdown(socket.SHUT_WR)

    destination.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
    for function in read_segments, write_segments:
        threading.Thread(target=function, daemon=True).start()


@contextlib.contextmanager
def start_delay_proxy(address: str, round_trip_seconds: float) -> Iterator[str]:
    """Yields the address of a proxy to `address`, which is "127.0.0.1:PORT"."""
    with contextlib.ExitStack() as stack:
        listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        upstream_address = "127.0.0.1", int(address.rpartition(":")[2])

        def accept_connections() -> None:
            with contextlib.suppress(OSError):
                while True:
                    downstream = stack.enter_context(listener.accept()[0])
                    upstream = stack.enter_context(socket.create_connection(upstream_address))
                    _forward_with_delay(downstream, upstream, round_trip_seconds / 2)
                    _forward_with_delay(upstream, downstream, round_trip_seconds / 2)

        threading.Thread(target=accept_connections, daemon=True).start()
        stack.callback(listener.shutdown, socket.SHUT_RDWR)  # This ends the wait in `accept`.
        yield f"127.0.0.1:{listener.getsockname()[1]}"
