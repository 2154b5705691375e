"""A model as a worker built it, in a process that no pack has touched. The caller compares its own copy with this."""

from __future__ import annotations

from collections.abc import Callable, Collection

import torch
from torch import nn

from ..shared.description import Description
from ..shared.reach import identities_at, name_of_class
from ..shared.weight_identity import digest_of, places_of, weights_of


class Reference:
    """Make it before anything changes or moves `module`. `dtype_of` names the dtype that a weight is cast to."""

    def __init__(
        self,
        module: nn.Module,
        dtype_of: Callable[[str], torch.dtype | None] = lambda name: None,
        stand_ins: str | None = None,
        lacking: Collection[str] = (),
    ) -> None:
        description = Description(module, stand_ins=stand_ins)
        self._entries = description.entries
        self._classes = {name_of_class(kind): kind for kind in description.reach.classes}
        self._lacking = lacking
        self._weights = weights_of(module)
        self._dtypes = {
            name: (dtype_of(name) if weight.is_floating_point() else None) or weight.dtype
            for name, weight in self._weights.items()
        }

    def layers(self) -> dict[str, str]:
        return self._entries

    def code(self, keys: list[str]) -> dict[str, str]:
        return identities_at(keys, self._classes)

    def weights(self) -> dict[str, tuple[str | None, torch.dtype, torch.dtype] | None]:
        """Each one's place and dtype in its file, and the dtype that it computes in. None if no file holds it."""
        places = places_of(self._weights)
        found = {name: (places.get(name), self._weights[name].dtype, dtype) for name, dtype in self._dtypes.items()}
        return found | dict.fromkeys(self._lacking)

    def digests(self, names: list[str]) -> dict[str, str]:
        return {name: digest_of(self._weights[name].to(self._dtypes[name])) for name in names}
