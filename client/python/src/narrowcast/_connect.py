"""`connect` and `connect_async`."""

import inspect
import numbers
from collections.abc import Callable, Coroutine, Generator
from typing import Any, Concatenate, ParamSpec, TypeVar

from ._client import AsyncClient, Client, convert_exceptions
from ._embedded import EmbeddedServer
from ._error import make_invalid_argument, require_seconds, require_string
from ._transport.channel import AsyncioChannel, BlockingChannel, Channel, run_blocking
from ._transport.connection import Connection, check_not_forked
from ._transport.endpoint import Endpoint, FilePath, Tls
from ._transport.interrupts import run_guarded
from ._transport.transfer_dispatcher import TransferDispatcher

P = ParamSpec("P")
T = TypeVar("T")


@convert_exceptions
async def _open_client(
    channel_type: type[Channel],
    address: str | None = None,
    *,
    token: str | None = None,
    tls: Tls | FilePath | bool | None = None,
    insecure: bool = False,
    timeout: float = 600,
    connect_timeout: float = 3,
    piece_bytes: int | None = None,
    shared_memory: bool = True,
) -> AsyncClient:
    """Connects to "host:port" or "unix:PATH". With no address, starts an embedded server.

    Args:
        token: The server's token, or the text of its token file.
        tls: True for a publicly trusted certificate, the path of a CA's PEM file, or a `Tls`.
        insecure: Allows sending the token in plaintext to a non-loopback address.
        timeout: The default timeout of a call, in seconds.
        connect_timeout: The seconds for which the server may be unreachable before a call fails.
        piece_bytes: The payload bytes of a request plus its response. The server sets the default.
        shared_memory: False uses only gRPC messages, even with a server on this host.
    """
    check_not_forked()
    timeout = require_seconds(timeout, "timeout")
    connect_timeout = require_seconds(connect_timeout, "connect_timeout")
    if piece_bytes is not None and not isinstance(piece_bytes, numbers.Integral):
        raise make_invalid_argument(f"piece_bytes must be an integer, got {piece_bytes!r}")
    server = None
    if address is None:
        server = await channel_type.run_task(EmbeddedServer)
        address = server.address
    elif ":" not in require_string(address, "address"):
        raise make_invalid_argument(f"address must be host:port or unix:PATH, got {address!r}")
    endpoint = Endpoint(address, token, tls, insecure)
    connection = Connection(channel_type(endpoint, connect_timeout), timeout, server)
    try:
        await connection.open(piece_bytes, shared_memory)
    except BaseException:
        await connection.close()
        raise
    return AsyncClient(TransferDispatcher(connection, shared_memory))


class _PendingClient:
    """Can be awaited for its client, or entered with `async with`."""

    def __init__(self, coroutine: Coroutine[Any, Any, AsyncClient]) -> None:
        self._coroutine = coroutine

    def __await__(self) -> Generator[Any, None, AsyncClient]:
        return self._coroutine.__await__()

    async def __aenter__(self) -> AsyncClient:
        self._client = await self._coroutine
        return self._client

    async def __aexit__(self, *exception: object) -> None:
        await self._client.close()


def _make_connect(
    open_client: Callable[Concatenate[Any, P], Coroutine[Any, Any, AsyncClient]],
    channel_type: type[Channel],
    wrap_result: Callable[[Coroutine[Any, Any, AsyncClient]], T],
) -> Callable[P, T]:
    """Derives a public function, with its signature and docstring, from `_open_client`."""

    def connect(*args: P.args, **kwargs: P.kwargs) -> T:
        return wrap_result(open_client(channel_type, *args, **kwargs))

    _, *parameters = inspect.signature(open_client).parameters.values()
    vars(connect)["__signature__"] = inspect.Signature(parameters)  # help() reads this.
    connect.__doc__ = open_client.__doc__
    return connect


def _connect_blocking(coroutine: Coroutine[Any, Any, AsyncClient]) -> Client:
    return Client(run_guarded(lambda: run_blocking(coroutine)))


connect = _make_connect(_open_client, BlockingChannel, _connect_blocking)
connect_async = _make_connect(_open_client, AsyncioChannel, _PendingClient)
