"""PyTorch layers whose weights are on a narrowcast server.

import narrowcast as nc
import narrowcast.torch

with nc.connect("localhost:50051") as client:
    narrowcast.torch.offload(model, client, "nvfp4")
    model(inputs)
"""

from ._experts import RemoteExperts
from ._layer import RemoteLinear
from ._offload import Offloaded, offload
from ._pretrained import from_pretrained, rebind

__all__ = ["Offloaded", "RemoteExperts", "RemoteLinear", "from_pretrained", "offload", "rebind"]
