"""The weightless transformer that a diffusers pipeline calls in place of its own."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any, NoReturn

import torch
from diffusers.models.modeling_outputs import Transformer2DModelOutput
from diffusers.models.transformers.transformer_ltx2 import AudioVisualModelOutput

from ...parallel.files import FileRef
from ...parallel.group import take
from ...parallel.layout import Layout
from ...workers.caller.config import ParallelConfig
from ...workers.caller.input_cache import Reused
from ..handle import TransformerHandle
from ..pipeline import Lora
from . import inputs
from .folder import build_empty, count_parameters


class RemoteTransformer(torch.nn.Module):
    """Offers only what diffusers' LTX pipelines read, so that any other change to it fails and is not ignored."""

    def __init__(self, parallel_config: ParallelConfig, part: FileRef, dtype: torch.dtype) -> None:
        super().__init__()
        path = Path(part["path"])
        model = build_empty(path, num_layers=0)
        self.config = model.config
        # These hold no weights; pipelines ask them for coordinates.
        self.rope, self.audio_rope = model.rope, getattr(model, "audio_rope", None)
        self._signature = inspect.signature(model.forward)
        # Follows .to(), which is how a pipeline learns its device.
        self._anchor = torch.nn.Parameter(torch.empty(0, dtype=dtype), requires_grad=False)
        self.dtype = dtype
        self.loras: Sequence[Lora] = ()
        source, weight_bytes = {"part": part, "dtype": dtype}, count_parameters(path) * dtype.itemsize
        self.handle = TransformerHandle(
            parallel_config, "models.diffusers_ltx.adapter:LtxAdapter", source, weight_bytes
        )

    @property
    def device(self) -> torch.device:
        return self._anchor.device

    def cache_context(self, *args: Any, **kwargs: Any) -> AbstractContextManager[None]:
        return nullcontext()

    def load_lora_adapter(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise ValueError("This transformer is on the workers. Give its LoRAs as workers.put(pipe, loras={file: 1.0}).")

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if self._anchor.dtype != self.dtype:
            raise ValueError(f"The workers hold this transformer in {self.dtype}. Choose the dtype when you load it.")
        arguments = dict(self._signature.bind(*args, **kwargs).arguments)
        return_dict = arguments.pop("return_dict", True)
        if unknown := [name for name, value in arguments.items() if name not in inputs.KNOWN and value is not None]:
            raise ValueError(f"Splitreel does not know how to split {', '.join(unknown)}. Update Splitreel.")
        hidden = arguments["hidden_states"]
        working_bytes = inputs.activation_bytes(self.config, arguments, Layout())  # one worker may get all the work
        loras = [(lora.file, lora.strength) for lora in self.loras]
        pieces = self.handle.forward(_for_sending(arguments), working_bytes, loras, lora_version=loras or None)

        video = hidden.new_empty((*hidden.shape[:2], pieces[0]["video"].shape[2]), dtype=self.dtype)
        for piece in pieces:
            take(take(video, 0, piece["samples"]), 1, piece["tokens"]).copy_(piece["video"])
        if self.audio_rope is None:
            return Transformer2DModelOutput(video) if return_dict else (video,)
        audio = torch.cat([piece["audio"] for piece in pieces if "audio" in piece]).to(hidden.device)
        return AudioVisualModelOutput(video, audio) if return_dict else (video, audio)


def _for_sending(arguments: inputs.Arguments) -> dict[str, Any]:
    sent = dict(arguments)
    for name in inputs.MASKS:
        if (mask := sent.get(name)) is None:
            continue
        # The model reads a text mask of three dimensions as a bias, where 1 is not neutral.
        multiplies = name == "video_self_attention_mask" or mask.ndim == 2
        if multiplies and bool((mask == 1).all()):
            sent[name] = None  # a mask that hides nothing would still rule out the fastest kernels
        elif name == "video_self_attention_mask" and mask.stride(0) == 0:
            sent[name] = mask[:1]
    return sent | {name: Reused(sent[name]) for name in inputs.CONDITIONING if sent.get(name) is not None}
