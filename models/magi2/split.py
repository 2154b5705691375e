"""What is split over the ranks in one call of a transformer, and how the caller joins the results.

A layout's batch groups each take whole guidance branches, and cut their tokens into consecutive runs. Attention
stays inside a batch group. The preview's experts are spread over all ranks, whatever the layout.
"""

from collections.abc import Sequence
from functools import partial
from typing import TypedDict

import torch
from torch import Tensor

from ...parallel.attention.chooser import Kernels
from ...parallel.attention.patterns import packed
from ...parallel.attention.split import SplitAttention
from ...parallel.group import Group, split_evenly
from ...parallel.layout import Mesh
from .experts import ExpertExchange
from .latents import grid_of
from .preview import Preview
from .refiner import Refiner
from .tokens import Span, Tokens, audio_span, image_spans, text_span, video_span
from .window import BlockWindow, block_order

# One rank's result: for each pass through the model, the video and the audio velocities of its tokens.
Passes = list[list[Tensor]]


class Conditioning(TypedDict):
    """What stays the same through a run."""

    texts: list[Tensor]  # [n, C] for each guidance branch, the conditional one first
    images: list[Tensor]  # whitened latents [48, 1, h, w], which every branch sees
    markers: list[Tensor]  # [C] for each image


def preview_samples(video: Tensor, audio: Tensor, conditioning: Conditioning) -> list[list[Span]]:
    """The spans of each guidance branch, for `video` [48, T, H, W] and `audio` [L, 64]."""
    generated = [video_span(video), audio_span(audio)]
    images = image_spans(conditioning["images"], conditioning["markers"], video.shape[1])
    return [[*generated, text_span(text), *images] for text in conditioning["texts"]]


def run_preview(
    model: Preview,
    samples: Sequence[Sequence[Span]],
    timestep: int,
    group: Group,
    mesh: Mesh,
    kernels: Kernels,
    expert_shares: Sequence[range] = (),
) -> list[Tensor]:
    """A group's branches are packed into one pass, so that streamed experts cross to the device once a step."""
    lengths = [sum(map(len, sample)) for sample in samples]
    totals = [sum(lengths[index] for index in run) for run in split_evenly(len(samples), mesh.batch.size)]
    counts = [len(run) for index, total in enumerate(totals) for run in mesh.layout.token_runs(total, index)]
    mine = mesh.samples(len(samples))
    attention = SplitAttention(mesh, totals[mesh.batch.rank], kernels)
    attend = partial(attention, pattern=packed([lengths[index] for index in mine]))
    tokens = Tokens([span for index in mine for span in samples[index]], attention.own, group.device)
    return model(tokens, timestep, attend, ExpertExchange(group, counts, model.config, expert_shares))


def run_refiner(
    model: Refiner, video: Tensor, audio: Tensor, texts: Sequence[Tensor], mesh: Mesh, kernels: Kernels
) -> Passes:
    """A group's branches run one after the other, which halves the activations."""
    window = BlockWindow(grid_of(video), model.config.window)
    cells = video_span(video).take(block_order(grid_of(video), model.config.window))
    passes = []
    for index in mesh.samples(len(texts)):
        spans = [cells, audio_span(audio), text_span(texts[index])]
        attention = SplitAttention(mesh, sum(map(len, spans)), kernels)
        passes.append(model(Tokens(spans, attention.own, mesh.sequence.device), attention, window))
    return passes


def join_velocities(
    results: Sequence[Passes], branches: int, grid: Sequence[int], order: Tensor | None = None
) -> list[Tensor]:
    """Every rank's passes as video [branches, 48, T, H, W] and audio [branches, L, 64]. `order` is that of the cells.

    With at most two branches, either one group makes all passes or each group makes one, so this order is the
    branches' own.
    """
    parts = [passes[index] for index in range(len(results[0])) for passes in results]
    video, audio = (torch.cat(rows) for rows in zip(*parts, strict=True))
    video, audio = (rows.unflatten(0, (branches, len(rows) // branches)) for rows in (video, audio))
    if order is not None:
        video = torch.empty_like(video).index_copy_(1, order, video)
    return [video.transpose(1, 2).unflatten(2, tuple(grid)), audio]
