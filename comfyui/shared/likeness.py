"""Whether a module in ComfyUI's process is still what a worker would build from its file."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping
from copy import copy
from itertools import chain

import torch
from torch import nn

from ...parallel.weights.inventory import take_apart

_PREFIXES = ("", "model.diffusion_model.", "diffusion_model.", "model.", "vae.", "first_stage_model.")
_RUN_LENGTH = 32
# What ComfyUI sets on layers as it moves them between devices.
_BOOKKEEPING = ("_", "comfy_", "prev_comfy_", "seed_key", "training", "model_", "lowvram_", "current_")

Settings = dict[tuple[str, str], object]  # plain attributes, such as a padding mode, by their layer's path and name


class WeightSamples:
    """Three runs of values from each of a file's tensors: reading all of a 42 GB file would take minutes.

    That finds a weight that was scaled, merged with a LoRA or taken from another file, but not an edit of a few rows.
    """

    def __init__(self, stored: Mapping[str, torch.Tensor], module: nn.Module) -> None:
        names = _weights_of(module).keys()
        prefix = max(_PREFIXES, key=lambda prefix: sum(prefix + name in stored for name in names))
        tensors = {name: stored[prefix + name] for name in names if prefix + name in stored}
        self._samples = {name: (tensor.numel(), _sample(tensor).clone()) for name, tensor in tensors.items()}
        self.lacking = [name for name, _ in module.named_parameters() if name not in tensors]

    def first_changed(self, module: nn.Module, originals: Mapping[str, torch.Tensor]) -> str | None:
        """The name of a weight that differs from the file's. `originals` stand in for those with a LoRA on."""
        groups: dict[object, dict[str, tuple[torch.Tensor, torch.Tensor]]] = defaultdict(dict)
        for name, weight in (_weights_of(module) | dict(originals)).items():
            if name not in self._samples or weight.is_meta:
                continue
            (count, stored), (data, *scales) = self._samples[name], take_apart(weight)[0]
            if scales and (data.dtype, data.numel()) != (stored.dtype, count):
                continue  # a quantised format that is repacked as it loads
            if data.numel() != count:
                return name
            groups[data.device, data.dtype, stored.dtype][name] = (_sample(data), stored)
        for pairs in groups.values():
            live, expected = (torch.cat(side, 1) for side in zip(*pairs.values(), strict=True))
            if not _equal(live, expected):
                return next(name for name, pair in pairs.items() if not _equal(*pair))
        return None


def looks_like(live: torch.Tensor, stored: torch.Tensor) -> bool:
    """Whether a plain weight has the samples of one in a file."""
    is_plain = type(live) in (torch.Tensor, nn.Parameter) and live.shape == stored.shape
    return is_plain and _equal(_sample(live), _sample(stored))


class SettingsWatch:
    """Whether `module` still has these settings. Quick enough for every call: a wrapper may change one for a step."""

    def __init__(self, module: nn.Module, settings: Settings) -> None:
        layers = dict(module.named_modules())
        self._entries = [
            (path, vars(layers[path]), name, value) for (path, name), value in settings.items() if path in layers
        ]

    def changed(self) -> Iterator[str]:
        for path, attributes, name, expected in self._entries:
            value = attributes.get(name)
            if value is not expected and not (_is_plain(value) and value == expected):
                yield f"{path}.{name}".lstrip(".")


def settings_of(module: nn.Module) -> Settings:
    return {
        (path, name): copy(value)
        for path, layer in module.named_modules()
        for name, value in vars(layer).items()
        if not name.startswith(_BOOKKEEPING) and _is_plain(value)
    }


def first_other_setting(module: nn.Module, reference: nn.Module) -> str | None:
    """The path of a layer or a setting in which two modules differ."""
    ours, theirs = dict(module.named_modules()), dict(reference.named_modules())
    for path in sorted(ours.keys() | theirs.keys()):
        if type(ours.get(path)).__qualname__ != type(theirs.get(path)).__qualname__:
            return path or type(module).__name__
    for (path, name), value in settings_of(module).items():
        if vars(theirs[path]).get(name, value) != value:
            return f"{path}.{name}".lstrip(".")
    return None


def _is_plain(value: object) -> bool:
    if isinstance(value, (tuple, list)):
        return bool(value) and all(map(_is_plain, value))
    return isinstance(value, (bool, int, float, str))


def _weights_of(module: nn.Module) -> dict[str, torch.Tensor]:
    return dict(chain(module.named_parameters(), module.named_buffers()))


def _sample(tensor: torch.Tensor) -> torch.Tensor:
    """[3, n]: the start, the middle and the end."""
    length = min(tensor.numel(), _RUN_LENGTH)
    return tensor.as_subclass(torch.Tensor).contiguous().as_strided((3, length), ((tensor.numel() - length) // 2, 1))


def _equal(live: torch.Tensor, stored: torch.Tensor) -> bool:
    return torch.equal(live.cpu().float().nan_to_num(), stored.to(live.dtype).float().nan_to_num())
