"""Full AdaLN: two fifths of the weights, which turn a few timesteps into each block's modulation.

No rank keeps them on its device. Each reads those of its share of the blocks, once for all timesteps of the sampler's
schedule, and keeps the results on the host. A step then takes one all-gather. A timestep that is off the schedule
costs another reading.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from types import MethodType
from typing import Any

import torch
from comfy.ldm.minimax import model as h3
from torch import Tensor, nn

from ....parallel.estimate import Workload
from ....parallel.group import split_evenly
from ....parallel.hooks import replaced
from ...family import Arguments
from ...step import Step

_STEPS_AHEAD = 32  # at the released size, a timestep's results take 10 MB over all ranks


class Modulation:
    def __init__(self, network: h3.MiniMaxH3Model) -> None:
        self._network = network
        self._layers = [block.adaln_proj for block in network.blocks]
        self._own = range(0)  # the blocks that this rank computes
        self._kept: dict[float, Tensor] = {}  # by timestep: [own blocks, terms, modalities, width]

    def clear(self) -> None:
        self._kept = {}

    def device_bytes(self, num_timesteps: int, work: Workload) -> tuple[int, int]:
        """What a call's table takes throughout, and what making it takes beside that, before the first block."""
        linear = self._layers[0].linear
        table = num_timesteps * len(self._layers) * linear.out_features * work.element_size
        weight = linear.out_features * linear.in_features * work.element_size
        stream = 2 * work.tokens * self._network.hidden_size * work.element_size
        return table, table + 2 * weight + stream  # a weight as it is stored, and as it is used

    @contextmanager
    def applied(self, arguments: Arguments, step: Step | None) -> Iterator[None]:
        """Around a call. Its timesteps are known once the network embeds them."""
        with ExitStack() as stack:

            def serve(_embedder: nn.Module, inputs: tuple[Tensor], _output: Tensor) -> None:
                for layer, rows in zip(self._layers, self._table(inputs[0].tolist(), arguments, step), strict=True):
                    stack.enter_context(replaced(layer, "splitreel_rows", rows))
                    stack.enter_context(replaced(layer, "forward", MethodType(_from_table, layer)))

            stack.enter_context(self._network.time_embedder.register_forward_hook(serve))
            yield

    def _table(self, timesteps: list[float], arguments: Arguments, step: Step | None) -> Tensor:
        """[blocks, terms, timesteps x modalities, width]. What a rank has kept never decides on an exchange."""
        runs = split_evenly(len(self._layers), step.mesh.sequence.size if step else 1)
        own, context = runs[step.mesh.sequence.rank if step else 0], arguments["context"]
        if own != self._own:
            self._own, self._kept = own, {}
        if not self._kept.keys() >= set(timesteps):
            wanted = {*timesteps, *self._coming_timesteps(arguments)}
            self._kept = {timestep: rows for timestep, rows in self._kept.items() if timestep in wanted}
            self._compute(sorted(wanted - self._kept.keys()), context)
        shard = torch.cat([self._kept[timestep] for timestep in timesteps], 2).to(context.device)
        return step.mesh.sequence.all_gather(shard, 0, [len(run) for run in runs], "modulation") if step else shard

    def _compute(self, timesteps: Sequence[float], context: Tensor) -> None:
        values = torch.tensor(timesteps, dtype=torch.float32, device=context.device)
        embedded = self._network.time_embedder.forward(values).to(context.dtype)
        first = self._layers[0]
        shape = len(self._own), first.expand, len(timesteps) * first.modalities, first.hidden
        results = torch.empty(shape, dtype=context.dtype, device="cpu")
        for place, index in enumerate(self._own):
            results[place] = torch.stack(self._layers[index](embedded))
        self._kept.update(zip(timesteps, results.split(first.modalities, 2), strict=True))

    def _coming_timesteps(self, arguments: Arguments) -> list[float]:
        """Of the video and the audio at the schedule's next steps. A wrong guess costs time, and changes no result."""
        options, now = arguments["transformer_options"], arguments["timestep"].flatten()[0]
        if options.get("sample_sigmas") is None:
            return []
        schedule = options["sample_sigmas"][:-1].float() * 1000
        video = (schedule[schedule <= now][:_STEPS_AHEAD] / 1000.0).clamp(min=1e-6)
        video_shift = float(options.get("minimax_h3_sigma_shift_video", self._network.sigma_shift_video))
        audio_shift = float(options.get("minimax_h3_sigma_shift_audio", self._network.sigma_shift_audio))
        return (1.0 - torch.cat([video, h3.time_shift_sigma(video, video_shift, audio_shift)])).tolist()


def _from_table(layer: Any, _embedded: Tensor) -> tuple[Tensor, ...]:
    return layer.splitreel_rows.unbind()
