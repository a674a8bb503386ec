"""The Python SDK of narrowcast.

import narrowcast as nc

with nc.connect("localhost:50051") as client:
    q = client.quantize(weights, "fp4_planar")
    y = client.linear(activations, client.load(q))
"""

from ._client import AsyncClient, Client
from ._connect import connect, connect_async
from ._error import Error
from ._operations.banks import Bank
from ._operations.hessians import Hessian
from ._quantized import Quantized
from ._transport.endpoint import Tls
from ._transport.traffic import Traffic

__all__ = [
    "AsyncClient",
    "Bank",
    "Client",
    "Error",
    "Hessian",
    "Quantized",
    "Tls",
    "Traffic",
    "connect",
    "connect_async",
]
