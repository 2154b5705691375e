"""Make a diffusers LTX decoder run on the workers, so that its pipeline is called as usual."""

from __future__ import annotations

import copy
import inspect
import logging
import uuid
from collections.abc import Iterator
from typing import Any

import torch

from ...parallel.decode.schedule import Footprint
from ...parallel.files import FileRef
from ...workers.caller.config import ParallelConfig
from ...workers.caller.input_cache import Versioned
from ...workers.caller.model_handle import ModelHandle
from ..decode.driver import Decode, decode, require_latent
from ..decode.fallback import Tiling, decode_whole
from ..pipeline import Progress, no_progress
from .decode_plan import DiffusionStandIn, StandIn
from .vae import CLASSES, LATE, is_diffusion, layers_of

logger = logging.getLogger("splitreel")

# The arguments of `decode` that are known to hold for every share of the picture. Keyframes, for one, do not.
_SPLIT_ARGUMENTS = {"self", "z", "temb", "causal", "generator", "num_inference_steps", "return_dict"}
# About how many tensors of the last level's size are alive at the peak of a decode.
_LIVE_TENSORS = 12


def decode_on_workers(
    model: Any, parallel_config: ParallelConfig, folder: FileRef | None = None, *, progress: Progress = no_progress
) -> RemoteDecoder:
    """Send `model.decode` to the workers until the handle is closed. Nothing else of the model changes.

    Workers read the weights from `folder`, and then the model here needs none; with no folder, they get the model's
    own. `progress(done, total)` counts tiles, and may raise to cancel.
    """
    if type(model).__name__ not in CLASSES:
        raise ValueError(f"{type(model).__name__} is not an LTX video decoder. Use one of {', '.join(CLASSES)}.")
    decoding = RemoteDecoder(model, parallel_config, folder, progress)
    model.decode = decoding.decode
    return decoding


class RemoteDecoder:
    def __init__(self, model: Any, parallel_config: ParallelConfig, folder: FileRef | None, progress: Progress) -> None:
        self.progress = progress
        self.handle: ModelHandle | None = None
        self._model, self._parallel_config, self._folder = model, parallel_config, folder
        self._name = uuid.uuid4().hex

    def close(self) -> None:
        """Give the model its own `decode` back. The workers release their copy once nothing else uses it."""
        if vars(self._model).get("decode") == self.decode:
            del self._model.decode
        self.handle = None

    def decode(self, z: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        """The model's own `decode`, in arguments and in result."""
        model = self._model
        require_latent(z, model.config.latent_channels)
        if z.dtype != model.dtype:
            raise ValueError(f"The latent is {z.dtype} and the decoder {model.dtype}. Convert the latent.")
        given = inspect.signature(type(model).decode).bind(model, z, *args, **kwargs).arguments
        if unknown := [name for name, value in given.items() if name not in _SPLIT_ARGUMENTS and value is not None]:
            logger.warning("Splitreel cannot split a decode with %s, so it runs unsplit.", " and ".join(unknown))
            return type(model).decode(model, z, *args, **kwargs)
        self.handle = ModelHandle(self._parallel_config, "models.diffusers_ltx.vae:Decoder", self._source(), 0)
        if model.use_tiling or getattr(model, "use_framewise_decoding", False):
            return decode(self.handle, self._describe({}, z, args, kwargs))
        generators = list(_generators([*args, *kwargs.values()]))
        states = [generator.get_state() for generator in generators]

        def describe(tiling: Tiling | None) -> Decode[Any]:
            for generator, state in zip(generators, states, strict=True):
                generator.set_state(state)
            return self._describe(_tile_settings(model, tiling) if tiling else {}, z, args, kwargs)

        # diffusers' convolutional VAEs repeat a frame at the first join in time, so they are cut in space only.
        return decode_whole(self.handle, describe, z.shape[2:], split_time=is_diffusion(model.decoder))

    def _describe(self, settings: dict[str, Any], z: torch.Tensor, args: Any, kwargs: Any) -> Decode[Any]:
        model, decoder = self._model, self._model.decoder
        stand_in = (DiffusionStandIn if is_diffusion(decoder) else StandIn)(model)
        twin = copy.copy(model)
        vars(twin).pop("_hf_hook", None)  # an offloading hook would bring the local weights to the GPU
        vars(twin).update(settings, decoder=stand_in)
        type(model).decode(twin, z, *args, **kwargs)

        tiles, whole = stand_in.tiles, stand_in.whole
        layers = layers_of(decoder, LATE) if whole else layers_of(decoder)
        down, across = layers.levels[-1].scale
        width = decoder.context_channels if is_diffusion(decoder) else decoder.conv_out.in_channels
        pixel_values = model.config.out_channels * down * across * model.config.patch_size**2
        footprint = Footprint(_LIVE_TENSORS * down * across * width * z.element_size(), pixel_values, z.element_size())

        def blend(outputs: Iterator[torch.Tensor]) -> Any:
            """In host memory, which leaves a shared GPU to the workers until they have finished."""
            stand_in.outputs = outputs
            result = type(model).decode(twin, z, *args, **kwargs)
            video = result[0].to(z.device)
            return (video,) if isinstance(result, tuple) else type(result)(sample=video)

        arguments = {"weights": self._weights(), "whole": whole}
        return Decode(layers, tiles, footprint, blend, arguments=arguments, progress=self.progress)

    def _source(self) -> dict[str, Any]:
        source = {"class": type(self._model).__name__, "dtype": self._model.dtype, "folder": self._folder}
        if self._folder is None:
            config = {name: value for name, value in self._model.config.items() if not name.startswith("_")}
            source |= {"config": config, "name": self._name}
        return source

    def _weights(self) -> Versioned | None:
        if self._folder is not None:
            return None
        state = self._model.decoder.state_dict()
        if any(tensor.is_meta or tensor.numel() == 0 for tensor in state.values()):
            raise ValueError("The decoder holds no weights to send to the workers. Give the folder that it came from.")
        # Weights that were replaced or edited in place are sent again.
        marks = tuple((tensor.data_ptr(), 0 if tensor.is_inference() else tensor._version) for tensor in state.values())
        return Versioned("weights", str(hash(marks)), lambda: dict(state))


def _generators(values: Any) -> Iterator[torch.Generator]:
    for value in values:
        if isinstance(value, torch.Generator):
            yield value
        elif isinstance(value, list):
            yield from _generators(value)


def _tile_settings(model: Any, tiling: Tiling) -> dict[str, Any]:
    settings: dict[str, Any] = {"use_tiling": True}
    ratios = model.temporal_compression_ratio, model.spatial_compression_ratio, model.spatial_compression_ratio
    for axis, ratio, size, stride in zip(
        ("num_frames", "height", "width"), ratios, tiling.size, tiling.stride, strict=True
    ):
        settings |= {f"tile_sample_min_{axis}": size * ratio, f"tile_sample_stride_{axis}": stride * ratio}
    return settings
