"""A stock VAE for one call, which loads nothing: ComfyUI's own code runs around the workers' results.

So cropping, batching, `process_input`, `process_output`, blending and the retry in tiles are all stock's.
"""

from __future__ import annotations

import functools
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

import comfy.model_management as mm
import comfy.model_patcher
import comfy.sd
import comfy.utils
import torch
from torch.overrides import TorchFunctionMode

from ...models.decode.driver import Decode, Tile, decode
from ...models.pipeline import no_progress
from ...parallel.decode.frames import Frames, shared_frames
from ...parallel.decode.halo import DoesNotFit
from ...parallel.decode.schedule import Footprint
from ...workers.caller.model_handle import ModelHandle
from ..shared import installation
from ..shared.ambient import ambient_state
from ..vae_plan import Coder, Decoder, with_stand_ins

_CPU = torch.device("cpu")
Code = Callable[[torch.Tensor], torch.Tensor]  # a model's `decode` or `encode`
T = TypeVar("T")
# Where tiles lie does not depend on their outputs. If each is one point, the blending costs next to nothing.
_TO_POINTS: dict[str, object] = {"output_channels": 1, "latent_channels": 1}
_TO_POINTS |= {f"{way}scale_ratio": lambda _: 1 for way in ("up", "down")}
_TO_POINTS |= {f"{way}scale_index_formula": lambda _: 0 for way in ("up", "down")}


class OddSize(Exception):
    """Pixels that are not two or more whole latent cells high and wide."""


@dataclass(frozen=True)
class Remote:
    """`coder`, of `vae`, on the workers."""

    vae: comfy.sd.VAE
    coder: Coder
    handle: ModelHandle
    work: str  # "decode" or "encode"
    frames: Frames | None = None  # for a decode's whole batch

    def in_tiles(self, volumes: Sequence[torch.Tensor], loop: Callable[[Code], torch.Tensor]) -> torch.Tensor:
        """`loop(code)`, which must call `code` for each of `volumes` in order, and gets the results as they arrive."""
        waiting = iter(volumes)

        def code(outputs: Iterator[torch.Tensor], asked: torch.Tensor) -> torch.Tensor:
            volume = next(waiting, None)
            if volume is None or volume.shape != asked.shape:
                raise installation.interface_changed("its VAE chose other tiles the second time")
            return self.coder.join(volume, outputs, None)

        tiles = [tile for volume in volumes for tile in self._tiles(volume)]
        return self._run(volumes[0], tiles, lambda outputs: loop(functools.partial(code, outputs)))

    def whole(
        self, volume: torch.Tensor, output_buffer: torch.Tensor | None = None, device: torch.device | None = None
    ) -> torch.Tensor:
        """In place of the model's `decode` or `encode`."""
        tiles = self._tiles(volume)
        try:
            if output_buffer is None or not (self.frames and self.frames.holds(output_buffer)):
                return self._run(volume, tiles, lambda outputs: self.coder.join(volume, outputs, output_buffer))
            start, count = output_buffer.storage_offset() // output_buffer[0].numel(), len(volume) // len(tiles)
            tiles = [replace(tile, into=self.frames.cut(start + count * i, count)) for i, tile in enumerate(tiles)]
            self._run(volume, tiles, lambda outputs: deque(outputs, maxlen=0))
            return output_buffer
        except DoesNotFit as error:
            raise mm.OOM_EXCEPTION(str(error)) from None

    def _tiles(self, volume: torch.Tensor) -> list[Tile]:
        cell = self.vae.spacial_compression_encode()
        is_odd = not volume.numel() or any(side % cell or side < 2 * cell for side in volume.shape[-2:])
        if self.work == "encode" and is_odd:
            raise OddSize
        return self.coder.tiles(volume, self.vae.device)

    def _run(self, first: torch.Tensor, tiles: list[Tile], blend: Callable[[Iterator[torch.Tensor]], T]) -> T:
        vae, estimate = self.vae, getattr(self.vae, f"memory_used_{self.work}")
        assert tiles[0].volume is not None
        working_bytes = estimate(first.shape, vae.vae_dtype) * len(tiles[0].volume) / tiles[0].cells
        pixel_values = vae.output_channels * vae.spacial_compression_decode() ** 2
        footprint = Footprint(working_bytes, pixel_values, vae.vae_dtype.itemsize)
        progress = comfy.utils.ProgressBar(len(tiles)).update_absolute if len(tiles) > 1 else no_progress
        settings = {"settings": ambient_state(vae.device)}
        job = Decode(self.coder.layers, tiles, footprint, blend, arguments=settings, progress=progress, topic=self.work)
        return decode(self.handle, job)


class HollowVAE(comfy.sd.VAE):
    def __init__(self, remote: Remote) -> None:
        vae = remote.vae
        self.__dict__.update(vars(vae), remote=remote)
        stand_ins = {remote.work: remote.whole, "comfy_has_chunked_io": True}
        self.first_stage_model = with_stand_ins(vae.first_stage_model, **stand_ins)
        self.patcher = _no_weights(int(mm.get_total_memory(vae.device)) - vae.model_size())

    def decode(self, samples: torch.Tensor, *args: object, **kwargs: object) -> torch.Tensor:
        decoder: Decoder = self.remote.coder
        shape, model = decoder.output_shape(samples.shape), self.first_stage_model
        vars(model)["decode_output_shape"] = lambda _: shape
        if decoder.blends or self.output_device != _CPU:
            return super().decode(samples, *args, **kwargs)
        with shared_frames(shape, self.vae_output_dtype()) as frames, _Allocating(shape, frames.tensor):
            vars(model)["decode"] = replace(self.remote, frames=frames).whole
            return super().decode(samples, *args, **kwargs)

    def decode_tiled_3d(self, samples: torch.Tensor, *args: object, **kwargs: object) -> torch.Tensor:
        return self._in_tiles(lambda vae: vae.decode_tiled_3d(samples, *args, **kwargs), samples.dtype)

    def encode_tiled_3d(self, samples: torch.Tensor, *args: object, **kwargs: object) -> torch.Tensor:
        return self._in_tiles(lambda vae: vae.encode_tiled_3d(samples, *args, **kwargs), samples.dtype)

    def _in_tiles(self, loop: Callable[[comfy.sd.VAE], torch.Tensor], dtype: torch.dtype) -> torch.Tensor:
        """ComfyUI's `loop` runs twice: to prepare its tiles, and to blend the results."""
        volumes, point = [], torch.zeros(1, 1, 1, 1, 1)

        def note(volume: torch.Tensor) -> torch.Tensor:
            volumes.append(volume)
            return point

        loop(self._around(note, **_TO_POINTS, output_device=_CPU, process_output=_same))
        return self.remote.in_tiles(
            volumes, lambda code: loop(self._around(code, process_input=_same, vae_dtype=dtype))
        )

    def _around(self, code: Code, **changes: object) -> comfy.sd.VAE:
        vae = object.__new__(comfy.sd.VAE)
        model = with_stand_ins(self.first_stage_model, decode=code, encode=code)
        vars(vae).update(vars(self), first_stage_model=model, device=_CPU, **changes)
        return vae


class _Allocating(TorchFunctionMode):
    """Answers `torch.empty` of this very `shape` object with `tensor`."""

    def __init__(self, shape: tuple[int, ...], tensor: torch.Tensor) -> None:
        super().__init__()
        self._shape, self._tensor = shape, tensor

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        return self._tensor if func is torch.empty and args and args[0] is self._shape else func(*args, **kwargs or {})


def _same(tensor: torch.Tensor) -> torch.Tensor:
    return tensor


@functools.cache
def _no_weights(free_bytes: int) -> comfy.model_patcher.ModelPatcher:
    """ComfyUI batches as many videos as fit, and they may share a draw of noise. What is really free changes with the
    workers and from run to run, so it is told what the first card has free with only this VAE on it.
    """
    patcher = comfy.model_patcher.ModelPatcher(torch.nn.Module(), load_device=_CPU, offload_device=_CPU)
    patcher.get_free_memory = lambda _: free_bytes
    return patcher
