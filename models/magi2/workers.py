"""The caller's weightless handle on MAGI-2's parts. Tensors go in and come back on the CPU."""

import logging
import math
from collections.abc import Generator, Sequence
from contextlib import closing
from typing import Any

import torch
from torch import Tensor

from ...parallel.decode.halo import DoesNotFit
from ...parallel.files import FileRef
from ...parallel.layout import Layout
from ...parallel.memory import gigabytes
from ...parallel.packet import map_leaves
from ...workers.caller.config import ParallelConfig
from ...workers.caller.input_cache import Reused
from ...workers.caller.model_handle import ModelHandle
from ..decode.runner import in_order
from ..handle import TransformerHandle
from .budget import ENCODER_BYTES, Site, decoder_footprint, preview_footprint, refiner_footprint
from .config import Config
from .latents import grid_of
from .split import Conditioning, join_velocities
from .text import MAX_TOKENS
from .turbo import TurboConfig
from .window import block_order

logger = logging.getLogger("splitreel")

# Calls say roughly what they need of a GPU, so that the caller's own models can leave a shared one.
_GPU = torch.device("cuda")


class Workers:
    def __init__(self, folder: FileRef, config: Config, parallel_config: ParallelConfig) -> None:
        self.parallel_config, self._config = parallel_config, config
        source = {"folder": folder, "is_even": parallel_config.layout != "auto"}
        self.preview = TransformerHandle(parallel_config, "models.magi2.denoisers:PreviewAdapter", source)
        self.refiner = TransformerHandle(parallel_config, "models.magi2.denoisers:RefinerAdapter", folder)
        self.coders = ModelHandle(parallel_config, "models.magi2.coders:CodersRunner", folder, weight_bytes=0)
        self._spread = Layout(ulysses=self.preview.size)

    def profile(self) -> Site:
        """Starts the workers, and loads nothing."""
        smallest = min(self.coders.call("profile"), key=lambda rank: rank["capacity"])
        device, topology = torch.device(smallest["device"]), smallest["topology"]
        return Site(device, smallest["capacity"], topology, self.parallel_config.weights, self.parallel_config.layout)

    def encode_texts(self, texts: Sequence[str]) -> list[dict[str, Any]]:
        encoded = self.coders.call("encode_texts", {"texts": list(texts)}, working_bytes=ENCODER_BYTES)[0]
        if (length := max(text["length"] for text in encoded)) > MAX_TOKENS:
            logger.warning(
                "A prompt has %d tokens, and MAGI-2 reads only the first %d. Shorten it: the end is ignored, and with "
                "it the mention of a first-frame image.",
                length,
                MAX_TOKENS,
            )
        return encoded

    def encode_image(self, pixels: Tensor) -> Tensor:
        return self.coders.call("encode_image", {"pixels": pixels}, working_bytes=ENCODER_BYTES)[0]

    def predict_preview(self, conditioning: Conditioning, latents: Sequence[Tensor], timestep: int) -> list[Tensor]:
        """The velocities of `latents` (video [1, 48, T, H, W] and audio [1, L, 64]) for each guidance branch."""
        video, audio = (latent[0] for latent in latents)
        arguments = {"video": video, "audio": audio, "conditioning": map_leaves(conditioning, Reused)}
        branches, grid = len(conditioning["texts"]), grid_of(video)
        needs = preview_footprint(self._config.preview, branches * math.prod(grid), self._spread, _GPU)
        results = self.preview.forward(arguments | {"timestep": timestep}, needs.working)
        return join_velocities(results, branches, grid)

    def predict_refiner(self, texts: Sequence[Tensor], latents: Sequence[Tensor], timestep: int = 0) -> list[Tensor]:
        """Like `predict_preview`. The audio latent may be left out, as it is when refining; the timestep is unused."""
        video = latents[0][0]
        audio = latents[1][0] if len(latents) > 1 else video.new_empty(0, self._config.refiner.audio_channels)
        arguments, grid = {"video": video, "audio": audio, "texts": list(map(Reused, texts))}, grid_of(video)
        needs = refiner_footprint(self._config.refiner, grid, 0, self._spread, _GPU)
        results = self.refiner.forward(arguments, needs.working)
        order = block_order(grid, self._config.refiner.window)
        return join_velocities(results, len(texts), grid, order)[: len(latents)]

    def decode_video(self, video: Tensor) -> Generator[Tensor, None, None]:
        """Runs of frames [1, 3, n, H, W] in order, roughly in [-1, 1]. Closing the iterator cancels the rest."""
        working = decoder_footprint(TurboConfig(), grid_of(video), _GPU).working
        with closing(self.coders.stream("decode_video", {"video": video}, working_bytes=working)) as emitted:
            try:
                yield from in_order(emitted)
            except DoesNotFit:  # smaller windows would give another picture
                raise DoesNotFit(
                    f"A worker ran out of memory in MAGI-2's decoder, which needs about {gigabytes(working)} at this "
                    "size. Close other programs that use its GPU, or make the video smaller."
                ) from None

    def decode_audio(self, audio: Tensor) -> Tensor:
        """[2, 2048 L], not yet resampled."""
        return self.coders.call("decode_audio", {"audio": audio}, working_bytes=ENCODER_BYTES)[0]
