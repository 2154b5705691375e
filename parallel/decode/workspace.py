"""Making a decoder's scratch memory shrink with its share of the volume.

Decoders and kernels work through their input in chunks of a fixed size. Left alone, every worker would need the
scratch memory of a whole decode. The size of a chunk changes no value beyond rounding, so a setting that a later
version no longer has costs only memory.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from ..hooks import replaced

# Smaller chunks than a quarter would not keep a GPU busy.
_MOST_HALVINGS = 2


def halvings_for(load: float) -> int:
    """How often a worker that holds `load` of the volume halves its chunks."""
    return min(round(-math.log2(load)), _MOST_HALVINGS)


@contextmanager
def shrunk(load: float, *sizes: tuple[Any, str]) -> Iterator[None]:
    """For a worker that holds `load` of the volume: scale each (module, constant) of `sizes`, and attention's masks."""
    halvings = halvings_for(load)
    # Where it has no fused kernel, comfy-kitchen builds a mask of up to 130 MB for each block of queries.
    kernel = sys.modules.get("comfy_kitchen.backends.eager.na")
    pick: Any = getattr(kernel, "_pick_tiles", None)

    def pick_smaller(dims: Sequence[int], windows: Sequence[int], *args: Any, **kwargs: Any) -> list[int]:
        block = list(pick(dims, windows, *args, **kwargs))
        for _ in range(halvings):
            _, axis = max((length / windows[axis], axis) for axis, length in enumerate(block))
            block[axis] = math.ceil(block[axis] / 2)
        return block

    with ExitStack() as stack:
        if pick and halvings:
            stack.enter_context(replaced(kernel, "_pick_tiles", pick_smaller))
        for module, name in sizes:
            if hasattr(module, name):
                stack.enter_context(replaced(module, name, getattr(module, name) >> halvings))
        yield
