"""Detects that a served checkpoint and its files are not one version while a model is bound."""

import grpc

from .._client import AsyncClient, Client, _make_blocking, convert_exceptions
from .._error import Error
from .._operations.banks import make_routing_key
from ..v1 import narrowcast_pb2 as pb


class VersionGuard:
    """Requires unchanged files and no reload on each replica, from `add_replica` until `verify`.

    Both methods raise FAILED_PRECONDITION, with a message that tells the user to repeat
    `function_name`.
    """

    def __init__(self, function_name: str) -> None:
        self._function_name = function_name
        self._initial_infos: dict[tuple[Client, str], pb.GetInfoResponse] = {}
        self._names: dict[tuple[Client, str], set[str]] = {}

    def add_replica(self, client: Client, affinity: str, name: str) -> None:
        """Must precede the first fetch with `affinity`. `name` is a tensor's name or a prefix."""
        replica = client, make_routing_key(affinity or name)
        if replica not in self._initial_infos:
            self._initial_infos[replica] = _fetch_info(*replica)
        self._require_unchanged_files(self._initial_infos[replica], name)
        self._names.setdefault(replica, set()).add(name)

    def verify(self) -> None:
        for replica, names in self._names.items():
            info, initial_count = _fetch_info(*replica), self._initial_infos[replica].reload_count
            if info.reload_count != initial_count:
                raise Error(
                    grpc.StatusCode.FAILED_PRECONDITION,
                    f"the server's reload_count changed from {initial_count} to "
                    f"{info.reload_count} during {self._function_name}, so the weights could be of "
                    f"two versions; call {self._function_name} again",
                )
            for name in names:
                self._require_unchanged_files(info, name)

    def _require_unchanged_files(self, info: pb.GetInfoResponse, name: str) -> None:
        checkpoints = [item for item in info.checkpoints if name.startswith(item.prefix)]
        prefix = max((item.prefix for item in checkpoints), key=len, default="")
        if any(item.changed and item.prefix == prefix for item in checkpoints):
            raise Error(
                grpc.StatusCode.FAILED_PRECONDITION,
                f"the files of the checkpoint with the prefix {prefix!r} have changed since the "
                "server loaded it; send SIGHUP to every replica, wait until `narrowcast info` "
                f"shows a higher reload_count, and call {self._function_name} again",
            )


@_make_blocking
@convert_exceptions
async def _fetch_info(client: AsyncClient, routing_key: str) -> pb.GetInfoResponse:
    """Returns the current state of one replica, whereas `Client.info` is that of `connect`."""
    connection, context = client._connection, client._make_context(None)
    context.routing_key = routing_key
    # The first page of the named banks makes the replica update the `changed` flags.
    request = pb.ListBanksRequest(named=True).SerializeToString()
    await connection.call_unary(context, "ListBanks", request)
    return await connection.fetch_info(context)
