"""What both processes must agree on for a text to give the same bits wherever it is encoded."""

from __future__ import annotations

import torch

from ...parallel import memory


def may_divide(device: torch.device, weights: str) -> bool:
    """Whether workers may divide a text's tokens, and so ComfyUI's process may never stand in for them.

    Where weights must be brought to a card, that takes the time, and every card would need all of them.
    """
    return weights == "shard" or memory.reads_host_memory(device)
