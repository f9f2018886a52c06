"""Quantised codes as PyTorch tensors."""

from __future__ import annotations

import torch

from firstlight.graph.kinds import FP8, INT4, INT8, BlockQuant

_DTYPES = {INT4.element: torch.uint8, INT8.element: torch.uint8, FP8.element: torch.float8_e4m3fn}


def decode(kind: BlockQuant, packed: torch.Tensor, depth: int) -> torch.Tensor:
    """From rows of bytes to the float32 values of their codes, before any offset or scale."""
    if kind.element.bits == 4:
        packed = torch.stack([packed & 15, packed >> 4], dim=2).flatten(1)
    return packed[:, :depth].view(_DTYPES[kind.element]).float()
