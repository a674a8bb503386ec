"""Interrupts calls on every transfer path at seeded random times, and checks every result.

Usage: interrupted_client.py ADDRESS INTERRUPT_COUNT
"""

import faulthandler
import os
import queue
import random
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from sdk_helpers import make_normal, make_ones

import narrowcast as nc


def send_interrupts(delays):
    for delay in iter(delays.get, None):
        time.sleep(delay)
        os.kill(os.getpid(), signal.SIGINT)


def make_checks(client, inline_client):
    """Returns a function for each transfer path. Its argument makes each result distinct."""
    w, q = make_normal(128, 256), make_ones(128, 128)
    bank, shared = client.load(q), client.empty(w.shape)

    def check_socket(value):
        assert (client.linear(np.full(128, value, np.float32), bank) == 128 * value).all()
        assert client.cast(np.float32(value), "i32") == value

    def check_stream(value):
        assert (inline_client.linear(np.full(128, value, np.float32), bank) == 128 * value).all()

    def check_unary(value):
        assert inline_client.cast(np.float32(value), "i32") == value

    def check_inline_chunks(value):
        assert np.array_equal(inline_client.cast(w + value, "f64"), w + value)

    def check_staged(value):
        assert np.array_equal(client.cast(w + value, "f64"), w + value)

    def check_in_place(value):
        shared[...] = w + value
        assert np.array_equal(client.cast(shared, "f64"), w + value)

    def check_upload(value):
        scales = np.full_like(q.scales, 100 + value % 20)
        uploaded = client.load(nc.Quantized(q.format, q.shape, q.data, scales))
        y = client.linear(np.ones(128, np.float32), uploaded)
        assert (y == 128 * 2.0 ** (value % 20 - 27)).all()
        client.drop(uploaded)

    return (
        check_socket,
        check_stream,
        check_unary,
        check_inline_chunks,
        check_staged,
        check_in_place,
        check_upload,
    )


def main(address, interrupt_count):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job inherits SIG_IGN.
    generator, delays = random.Random(0), queue.SimpleQueue()
    threading.Thread(target=send_interrupts, args=(delays,), daemon=True).start()
    with (
        nc.connect(address, timeout=30) as client,
        nc.connect(address, timeout=30, shared_memory=False, piece_bytes=100_000) as inline_client,
        ThreadPoolExecutor(1) as other_thread,
    ):
        checks = make_checks(client, inline_client)
        for index in range(interrupt_count):
            faulthandler.dump_traceback_later(40, exit=True)
            check = checks[index % len(checks)]
            try:
                delays.put(generator.uniform(0, 0.003))
                end_time = time.monotonic() + 0.5
                while time.monotonic() < end_time:  # Python discards an interrupt in a finalizer.
                    check(generator.randrange(1000))
            except KeyboardInterrupt:
                print("interrupted")
            # A reentrant lock that the main thread failed to release blocks only other threads.
            other_thread.submit(check, 1000 + index).result()
        for check in checks:
            check(1)
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
