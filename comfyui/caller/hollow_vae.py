"""A stock VAE for one call, which loads nothing: ComfyUI's own code runs around the workers' results.

So cropping, batching, `process_input`, `process_output`, blending and the retry in tiles are all stock's.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import comfy.model_management as mm
import comfy.model_patcher
import comfy.sd
import comfy.utils
import torch

from ...models.decode.driver import Decode, decode
from ...models.pipeline import no_progress
from ...parallel.decode.halo import DoesNotFit
from ...parallel.decode.schedule import Footprint
from ...workers.caller.model_handle import ModelHandle
from ..shared import installation
from ..vae_plan import Coder, with_stand_ins

_CPU = torch.device("cpu")
Code = Callable[[torch.Tensor], torch.Tensor]  # a model's `decode` or `encode`


@dataclass(frozen=True)
class Remote:
    """`coder`, of `vae`, on the workers."""

    vae: comfy.sd.VAE
    coder: Coder
    handle: ModelHandle

    def run(self, volumes: Sequence[torch.Tensor], use: Callable[[Code], torch.Tensor]) -> torch.Tensor:
        """`use(code)`, which must call `code` for each of `volumes` in order, and gets the results as they arrive."""
        vae, waiting = self.vae, iter(volumes)
        tiles = [tile for volume in volumes for tile in self.coder.tiles(volume, vae.device)]

        def code(outputs: Iterator[torch.Tensor], asked: torch.Tensor) -> torch.Tensor:
            volume = next(waiting, None)
            if volume is None or volume.shape != asked.shape:
                raise installation.interface_changed("its VAE chose other tiles the second time")
            return self.coder.join(volume, outputs)

        assert tiles[0].volume is not None
        working_bytes = vae.memory_used_decode(volumes[0].shape, vae.vae_dtype) * len(tiles[0].volume)
        values = vae.output_channels * vae.spacial_compression_decode() ** 2
        footprint = Footprint(working_bytes / tiles[0].cells, values, vae.vae_dtype.itemsize)
        progress = comfy.utils.ProgressBar(len(tiles)).update_absolute if len(tiles) > 1 else no_progress
        layers = self.coder.layers()
        job = Decode(layers, tiles, footprint, lambda outputs: use(functools.partial(code, outputs)), progress=progress)
        return decode(self.handle, job)

    def whole(self, volume: torch.Tensor, output_buffer: torch.Tensor | None = None) -> torch.Tensor:
        """In place of the model's `decode` or `encode`."""
        try:
            output = self.run([volume], lambda code: code(volume))
        except DoesNotFit as error:
            raise mm.OOM_EXCEPTION(str(error)) from None
        return output if output_buffer is None else output_buffer.copy_(output)


class HollowVAE(comfy.sd.VAE):
    def __init__(self, remote: Remote) -> None:
        vae = remote.vae
        self.__dict__.update(vars(vae), remote=remote)
        self.first_stage_model = with_stand_ins(vae.first_stage_model, decode=remote.whole)
        self.patcher = _no_weights(int(mm.get_total_memory(vae.device)) - vae.model_size())

    def decode_tiled_3d(self, samples: torch.Tensor, *args: object, **kwargs: object) -> torch.Tensor:
        return self._in_tiles(lambda vae: vae.decode_tiled_3d(samples, *args, **kwargs))

    def _in_tiles(self, loop: Callable[[comfy.sd.VAE], torch.Tensor]) -> torch.Tensor:
        """ComfyUI's `loop` runs twice: to find its tiles, and to blend them."""
        volumes, point = [], torch.zeros(1, 1, 1, 1, 1)

        def note(volume: torch.Tensor) -> torch.Tensor:
            volumes.append(volume)
            return point

        # Where tiles lie does not depend on their outputs. If each is one point, the blending costs next to nothing.
        scales = {"upscale_ratio": lambda _: 1, "upscale_index_formula": lambda _: 0, "output_channels": 1}
        loop(self._around(note, **scales, output_device=_CPU, process_output=_same))
        return self.remote.run(volumes, lambda code: loop(self._around(code)))

    def _around(self, code: Code, **changes: object) -> comfy.sd.VAE:
        vae = object.__new__(comfy.sd.VAE)
        model = with_stand_ins(self.first_stage_model, decode=code)
        vars(vae).update(vars(self), first_stage_model=model, device=_CPU, **changes)
        return vae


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
