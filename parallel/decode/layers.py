"""Which layers of a decoder or an encoder look sideways, and at which resolution each one works."""

from __future__ import annotations

import logging
import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from torch import nn

logger = logging.getLogger("splitreel")

# Classes of torch, and their namesakes in the hosts, that are either found as mixers or work on each position alone.
_ORDINARY = {"Conv3d", "Dropout", "Identity", "LayerNorm", "Linear", "ModuleList", "RMSNorm", "Sequential", "SiLU"}
_ORDINARY |= {"Conv2d"}
_NARROWEST = 32  # channels: a narrower convolution is hardly faster


@dataclass(frozen=True)
class Level:
    """A run of layers at one spatial resolution. Pairs are (height, width).

    `scale` is its positions per latent cell. `flops` is its windows' work, and `values` what they read, for one of its
    positions and one frame of the video. A downsampler ends it by joining blocks of `block` positions.
    """

    scale: tuple[int, int] = (1, 1)
    window: tuple[int, int] = (1, 1)
    flops: float = 0.0
    values: float = 0.0
    block: tuple[int, int] = (1, 1)


@dataclass(frozen=True)
class Layers:
    """A network seen as windows and resamplers; all that lies between them works on each position alone.

    `mixers` maps each convolution or windowed attention to its level, and `resamplers` each layer that rescales to
    the level that it enters. `dims` are the height and width dimensions of their activations. `unsplit` has the
    levels of the few modules that need the whole picture, which every rank then runs.
    """

    dims: tuple[int, int]
    levels: tuple[Level, ...]
    mixers: dict[nn.Module, int]
    resamplers: dict[nn.Module, int]
    unknown: tuple[str, ...]
    unsplit: dict[nn.Module, int] = field(default_factory=dict)
    is_divisible: bool = True  # False if it is known to need whole tiles

    @classmethod
    def of(
        cls,
        modules: Sequence[nn.Module],
        dims: tuple[int, int],
        known: Collection[str],
        strides: Mapping[nn.Module, tuple[int, ...]] | None = None,
        shrinks: bool = False,
    ) -> Layers:
        """Read `modules`, which must come, like their children, in the order in which they run.

        A mixer is an innermost module with a (time, height, width) `kernel_size`. An upsampler has such a `stride`
        and no kernel of its own. `known` names the model's own classes, which have been read and found to do no more.
        `strides` has those of resamplers that do not state their own. In a network that `shrinks`, strides divide, and
        a convolution may have one.
        """
        levels, frames = [Level()], 1.0  # as a part of the input's
        mixers, resamplers = {}, {}
        everything = list(_children_first(modules))
        for module in everything:
            window, last = _window(module), levels[-1]
            stride = (strides or {}).get(module) or (_triple(module, "stride") if shrinks else _stride(module))
            if window and not any(_window(child) for child in module.children()):
                widest = max(last.window[0], window[0]), max(last.window[1], window[1])
                flops, values = _work(module)
                levels[-1] = Level(last.scale, widest, last.flops + flops * frames, last.values + values * frames)
                mixers[module] = len(levels) - 1
            if stride:
                frames = frames / stride[0] if shrinks else frames * stride[0]
            if stride and stride[1:] != (1, 1):
                levels[-1] = replace(levels[-1], block=(stride[1], stride[2]) if shrinks else (1, 1))
                levels.append(Level((last.scale[0] * stride[1], last.scale[1] * stride[2])))
                resamplers[module] = len(levels) - 1
        if shrinks:
            down, across = levels[-1].scale
            levels = [replace(each, scale=(down // each.scale[0], across // each.scale[1])) for each in levels]
        else:
            levels = [replace(each, flops=each.flops / frames, values=each.values / frames) for each in levels]
        unknown = {type(module).__name__ for module in everything if not _is_nearest(module)} - _ORDINARY - set(known)
        return cls(dims, tuple(levels), mixers, resamplers, tuple(sorted(unknown)))

    def most_sharers(self, num_workers: int) -> int:
        """How many workers can share one volume. An unknown layer might look sideways where no halo is exchanged."""
        if not self.is_divisible:
            return 1
        if self.unknown and num_workers > 1:
            names = ", ".join(self.unknown)
            logger.warning("Splitreel cannot split a volume at this VAE's %s, so only tiles run in parallel.", names)
            return 1
        return num_workers

    def require_size(self, sizes: Iterable[tuple[int, int]]) -> None:
        """Refuse in the caller an input that would fail on one worker alone, which would end the pool."""
        if any(getattr(mixer, "padding_mode", "") == "reflect" for mixer in self.mixers) and min(map(min, sizes)) < 2:
            raise ValueError(
                "This decoder mirrors its edges, so the video and each of its tiles must be at least 2 latent cells "
                "high and wide. Change the video's size, or the tile size and overlap."
            )

    def level_of(self, module: nn.Module) -> int:
        """The level of what `module` returns, for a module that is or holds a mixer or a resampler."""
        return max(self.resamplers.get(part, self.mixers.get(part, 0)) for part in module.modules())


def _work(mixer: Any) -> tuple[int, int]:
    """The operations and the input channels at one position of a convolution or a windowed attention."""
    window = math.prod(mixer.kernel_size)
    if hasattr(mixer, "in_channels"):
        return 2 * window * max(mixer.in_channels, _NARROWEST) * max(mixer.out_channels, _NARROWEST), mixer.in_channels
    width = min(part.in_features for part in mixer.modules() if hasattr(part, "in_features"))
    # Scores and their sum, four projections, and the feed-forward layer that follows: 16 x width^2 weights in all.
    return 4 * window * width + 32 * width**2, width


def _window(module: nn.Module) -> tuple[int, ...] | None:
    """The height and width of a kernel, unless both are 1."""
    kernel = _triple(module, "kernel_size")
    return kernel[1:] if kernel and kernel[1:] != (1, 1) else None


def _is_nearest(module: nn.Module) -> bool:
    """Whether it is an upsampler that only repeats values."""
    return isinstance(module, nn.Upsample) and "nearest" in module.mode and isinstance(module.scale_factor, tuple)


def _stride(module: Any) -> tuple[int, ...] | None:
    if _is_nearest(module):
        return (1, *map(int, module.scale_factor))[-3:]
    return None if hasattr(module, "kernel_size") else _triple(module, "stride")


def _triple(module: nn.Module, name: str) -> tuple[int, ...] | None:
    """An attribute that is (time, height, width)."""
    value = vars(module).get(name)
    if isinstance(module, nn.Conv2d):
        return (1, *getattr(module, name))
    return tuple(value) if isinstance(value, (tuple, list)) and len(value) == 3 else None


def _children_first(modules: Iterable[nn.Module]) -> Iterator[nn.Module]:
    for module in modules:
        yield from _children_first(module.children())
        yield module
