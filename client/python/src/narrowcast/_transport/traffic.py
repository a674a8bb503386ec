"""The counters of a client's transfer paths."""

from dataclasses import dataclass


@dataclass
class Traffic:
    """Payload counters of a client's completed compute calls, summed over both directions.

    Attributes:
        message_bytes: Bytes sent inline in messages.
        staged_bytes: Bytes copied through shared memory.
        in_place_bytes: Bytes that the server read or wrote in shared memory, with no copy.
        streamed_calls: Small linear and mlp calls that completed on an open stream or call socket.
        socket_calls: Calls of any kind that completed on a call socket.
    """

    message_bytes: int = 0
    staged_bytes: int = 0
    in_place_bytes: int = 0
    streamed_calls: int = 0
    socket_calls: int = 0
