"""The turbo VAE: a light decoder for Wan2.2 latents that runs on windows of a few latent frames."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional

from ...parallel.weights.checkpoint import assign_weights, map_pickle, read_json
from .latents import FRAMES_PER_LATENT

SLICE_ELEMENTS = 1 << 28
_CONFIG_NAME = "TurboV3-Wan22-TinyShallow_7_7.json"
_FIXED = {"decoder_causal": False, "patch_size": 2, "patch_size_t": 1, "use_unpatchify": True}


@dataclass(frozen=True)
class TurboConfig:
    """Lists run from the latent to the pixels; `depths` starts with the middle block."""

    latent_channels: int = 48
    widths: tuple[int, ...] = (512, 256, 128, 64)
    depths: tuple[int, ...] = (3, 3, 2, 2, 2)
    upsamples: tuple[bool, ...] = (True, True, True, False)
    space_only: tuple[bool, ...] = (False, False, True, False)
    first_window: int = 7
    window: int = 7


def read_turbo_config(folder: Path) -> TurboConfig:
    path = folder / _CONFIG_NAME
    values = read_json(path)
    for key, supported in _FIXED.items():
        if values.get(key, supported) != supported:
            raise ValueError(f"{path} sets {key} to {values[key]}, and only {supported} is supported.")
    lists = ("block_out_channels", "layers_per_block", "spatio_temporal_scaling", "spatio_only")
    try:
        widths, depths, upsamples, space_only = (tuple(values[f"decoder_{key}"][::-1]) for key in lists)
        windows = values["first_chunk_size"], values["step_size"]
        return TurboConfig(values["latent_channels"], widths, depths, upsamples, space_only, *windows)
    except KeyError as error:
        raise ValueError(f"{path} lacks {error}. Download it again from the MAGI-2 release.") from None


@dataclass(frozen=True)
class TimeWindow:
    """Latent frames to decode together (indices past the end repeat the last), and the output frames to keep."""

    latents: range
    keep: slice


def plan_windows(config: TurboConfig, num_latents: int) -> list[TimeWindow]:
    """The official windows. Their edges change the values, so they do not depend on the number of workers."""
    later = math.ceil(max(num_latents - config.first_window, 0) / config.window)
    edges = [0, *(config.first_window + index * config.window for index in range(later + 1))]
    windows = []
    for first, last in pairwise(edges):
        start, stop = (max(FRAMES_PER_LATENT * (edge - 1) + 1, 0) for edge in (first, min(last, num_latents)))
        lead = FRAMES_PER_LATENT if first else 0
        latents = range(max(first - 1, 0), min(last + 1, edges[-1]))
        windows.append(TimeWindow(latents, slice(lead, lead + stop - start)))
    return windows


def _normalise(x: Tensor, eps: float = 1e-8) -> Tensor:
    """Weightless RMS norm over channels, computed in float32."""
    power = torch.linalg.vector_norm(x, dim=1, keepdim=True, dtype=torch.float32).square_().div_(x.shape[1])
    return torch.mul(x, power.add_(eps).rsqrt_(), out=torch.empty_like(x))


def _norm_silu(x: Tensor) -> Tensor:
    return functional.silu(_normalise(x), inplace=True)


def _norm_relu(x: Tensor) -> Tensor:
    return _normalise(x).relu_()


class _Conv(nn.Module):
    """Pads time with the edge frames, and space with zeros.

    It works through a few frames at a time, since one volume of a 1080p window takes 4.8 GB and has more elements
    than many CUDA kernels can index.
    """

    def __init__(self, inputs: int, outputs: int, time: int = 3, space: int = 3) -> None:
        super().__init__()
        self.conv = nn.Conv3d(inputs, outputs, (time, space, space), padding=(0, space // 2, space // 2))

    def forward(
        self, x: Tensor, prepare: Callable[[Tensor], Tensor] = lambda x: x, onto: Tensor | None = None
    ) -> Tensor:
        """The convolution of `prepare(x)`, which acts on each cell alone. It is added to `onto` if that is given."""
        frames, reach = x.shape[2], self.conv.kernel_size[0] // 2
        result = x.new_zeros(len(x), self.conv.out_channels, *x.shape[2:]) if onto is None else onto
        step = max(1, SLICE_ELEMENTS // x[:, :, 0].numel())
        for start in range(0, frames, step):
            stop = min(start + step, frames)
            needed = torch.arange(start - reach, stop + reach, device=x.device).clamp(0, frames - 1)
            result[:, :, start:stop] += self.conv(prepare(x.index_select(2, needed)))
        return result


class _Resnet(nn.Module):
    def __init__(self, inputs: int, outputs: int, *, relu: bool = False) -> None:
        super().__init__()
        self.prepare = _norm_relu if relu else _norm_silu
        self.conv1, self.conv2 = _Conv(inputs, outputs), _Conv(outputs, outputs)
        self.conv_shortcut = _Conv(inputs, outputs, 1, 1) if inputs != outputs else None

    def forward(self, x: Tensor) -> Tensor:
        """May overwrite `x`."""
        hidden = self.conv1(x, self.prepare)
        if self.conv_shortcut is not None:
            x = self.conv_shortcut(x, partial(_normalise, eps=1e-6))
        return self.conv2(hidden, _norm_silu, onto=x)


class _Upsampler(nn.Module):
    def __init__(self, width: int, *, in_time: bool) -> None:
        super().__init__()
        self.resample = nn.Sequential(nn.Upsample(scale_factor=2), nn.Conv2d(width, width, 3, padding=1))
        self.time_conv = _Conv(width, 2 * width, space=1) if in_time else None

    def forward(self, x: Tensor, first_window: bool) -> Tensor:
        if self.time_conv is not None:
            x = torch.stack(self.time_conv(x).chunk(2, dim=1), dim=3).flatten(2, 3)
            x = x[:, :, 1:] if first_window else x
        return torch.stack([self.resample(frame) for frame in x.unbind(2)], dim=2)


class _Block(nn.Module):
    def __init__(self, inputs: int, width: int, depth: int, upsamples: bool = False, space_only: bool = False) -> None:
        super().__init__()
        self.conv_in = _Resnet(inputs, width) if inputs != width else nn.Identity()
        self.upsamplers = nn.ModuleList([_Upsampler(width, in_time=not space_only)] if upsamples else [])
        self.resnets = nn.Sequential(*(_Resnet(width, width, relu=upsamples) for _ in range(depth)))

    def forward(self, x: Tensor, first_window: bool) -> Tensor:
        x = self.conv_in(x)
        for upsampler in self.upsamplers:
            x = upsampler(x, first_window)
        return self.resnets(x)


class TurboDecoder(nn.Module):
    def __init__(self, config: TurboConfig) -> None:
        super().__init__()
        self.config = config
        widths = config.widths
        self.conv_in = _Conv(config.latent_channels, widths[0])
        self.mid_block = _Block(widths[0], widths[0], config.depths[0])
        inputs = (widths[0], *widths[:-1])
        stages = zip(inputs, widths, config.depths[1:], config.upsamples, config.space_only, strict=True)
        self.up_blocks = nn.ModuleList(_Block(*stage) for stage in stages)
        self.conv_out = _Conv(widths[-1], 12)

    def forward(self, latent: Tensor, first_window: bool) -> Tensor:
        """One window of raw latents [B, 48, t, h, w] to pixels [B, 3, 4t (less 3 in the first), 16h, 16w]."""
        x = self.conv_in(latent)
        for block in (self.mid_block, *self.up_blocks):
            x = block(x, first_window)
        x = self.conv_out(x, _norm_silu)
        # Channels are (colour, column offset, row offset).
        return x.unflatten(1, (3, 2, 2)).permute(0, 1, 4, 5, 3, 6, 2).flatten(5, 6).flatten(3, 4)


def load_turbo(folder: Path) -> TurboDecoder:
    """The decoder in `turbo_vae/`, checked, with its weights still mapped from the file."""
    with torch.device("meta"):
        decoder = TurboDecoder(read_turbo_config(folder))
    path = folder / "checkpoint.ckpt"
    content = map_pickle(path)
    stored = content.get("ema_state_dict", content.get("state_dict", content))
    named = {name.removeprefix("module."): tensor for name, tensor in stored.items()}
    tensors = {name.removeprefix("decoder."): tensor for name, tensor in named.items() if name.startswith("decoder.")}
    return assign_weights(decoder, tensors, path)
