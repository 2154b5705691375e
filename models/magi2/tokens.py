"""How latents, text and images become one sequence of tokens, and the part of it that one rank holds."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum

import torch
from torch import Tensor


class Modality(IntEnum):
    """In the order of the blocks of a per-modality weight."""

    VIDEO = 0
    AUDIO = 1
    TEXT = 2


@dataclass(frozen=True)
class Span:
    """Consecutive tokens of one modality: `features` [n, channels] at `positions` [n, 3] (time, row, column)."""

    modality: Modality
    features: Tensor
    positions: Tensor
    generated: bool = False

    def __len__(self) -> int:
        return len(self.features)

    def take(self, rows: slice | Tensor) -> "Span":
        return replace(self, features=self.features[rows], positions=self.positions[rows])


def video_span(video: Tensor) -> Span:
    """The cells of a latent [C, T, H, W], by frame, row and column."""
    frames, rows, columns = video.shape[1:]
    axes = torch.arange(frames, dtype=torch.float32), _centred(rows), _centred(columns)
    return Span(Modality.VIDEO, video.flatten(1).T, torch.cartesian_prod(*axes), generated=True)


def audio_span(audio: Tensor) -> Span:
    """Audio [L, C], spread over the time that one video latent frame per eight audio frames would take."""
    length = len(audio)
    positions = torch.zeros(length, 3)
    if length > 1:
        positions[:, 0] = torch.arange(length) * ((math.ceil(length / 8) - 1) / (length - 1))
    return Span(Modality.AUDIO, audio, positions, generated=True)


def text_span(text: Tensor) -> Span:
    """Text [n, C]. The official code scales every position to zero, except that of a lone token."""
    positions = torch.zeros(len(text), 3)
    if len(text) == 1:
        positions[0, 0] = -1
    return Span(Modality.TEXT, text, positions)


def image_spans(images: Sequence[Tensor], markers: Sequence[Tensor], num_frames: int) -> list[Span]:
    """A marker [C_text] and the cells [C, 1, h, w] of each image, placed after the clip's last frame."""
    spans = []
    for index, (image, marker) in enumerate(zip(images, markers, strict=True)):
        cells = video_span(image)
        positions = cells.positions + torch.tensor([num_frames + 2.0 + index, 0, 0])
        spans.append(Span(Modality.TEXT, marker[None], positions[:1] - torch.tensor([0, 1.0, 1.0])))
        spans.append(Span(Modality.VIDEO, cells.features, positions))
    return spans


def _centred(length: int) -> Tensor:
    return torch.arange(length, dtype=torch.float32) - (length - 1) / 2


def piece_length(device: torch.device) -> int:
    """Tokens that go through a token-wise step at once: enough to fill the device, and a bound on its temporaries."""
    return 1024 if device.type == "cpu" else 16384


class Tokens:
    """The tokens `share` of a sequence of spans, cut into pieces that are short and of one modality each."""

    def __init__(self, spans: Sequence[Span], share: range, device: torch.device) -> None:
        self.device = device
        self.pieces: list[tuple[slice, Span]] = []
        self.count = len(share)
        offset = 0
        for span in spans:
            first, last = max(share.start, offset), min(share.stop, offset + len(span))
            count = math.ceil((last - first) / piece_length(device))
            for index in range(count):
                start, stop = (first + (last - first) * edge // count for edge in (index, index + 1))
                piece = span.take(slice(start - offset, stop - offset))
                self.pieces.append((slice(start - share.start, stop - share.start), piece))
            offset += len(span)
        if not self.pieces:
            # A rank with no tokens still joins every exchange, with empty tensors of the right shapes.
            self.pieces.append((slice(0, 0), spans[0].take(slice(0, 0))))

    def map(self, step: Callable[[slice, Span], Sequence[Tensor]]) -> list[Tensor]:
        """Apply a token-wise `step(rows, span)` piece by piece, and join each of its results along dim 0."""
        joined: list[Tensor] = []
        for rows, span in self.pieces:
            results = step(rows, span)
            if len(self.pieces) == 1:
                return list(results)
            joined = joined or [result.new_empty(self.count, *result.shape[1:]) for result in results]
            for whole, result in zip(joined, results, strict=True):
                whole[rows] = result
        return joined
