"""CPU tensors in a graph that runs on a GPU.

Native code does all of its work on the GPU. CPU tensors go there on their way in, and what eager
mode would have on the CPU goes back when Python takes it over.
"""

from __future__ import annotations

import torch
from torch import fx


def gpu_of(module: fx.GraphModule) -> torch.device | None:
    values = (node.meta.get("val") for node in module.graph.nodes)
    return next((x.device for x in values if isinstance(x, torch.Tensor) and x.is_cuda), None)


def upload(x: torch.Tensor, device: torch.device) -> torch.Tensor:
    """All memory from the first element to the last, so that the tensor's strides hold there."""
    if x.ndim == 0:  # As in eager mode, a number needs no wait and can be captured.
        return torch.full((), x.item(), dtype=x.dtype, device=device)
    last = sum((extent - 1) * stride for extent, stride in zip(x.shape, x.stride(), strict=True))
    return x.detach().as_strided([last + 1 if x.numel() else 0], [1]).to(device)


def download(x: torch.Tensor) -> torch.Tensor:
    return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="cpu").copy_(x)
