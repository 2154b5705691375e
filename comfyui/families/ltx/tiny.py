"""Tiny LTX transformers with random weights, built from ComfyUI's own classes. They make noise, but the same noise."""

from __future__ import annotations

from typing import Any

import comfy.ops
import torch
from comfy.ldm.lightricks.av_model import LTXAVModel
from comfy.ldm.lightricks.model import LTXVModel

from ...family import randomise

_VIDEO = {
    "num_layers": 2,
    "num_attention_heads": 4,
    "attention_head_dim": 16,
    "cross_attention_dim": 64,
    "caption_channels": 48,
    "causal_temporal_positioning": True,
}
_2_0 = _VIDEO | {
    "audio_num_attention_heads": 4,
    "audio_attention_head_dim": 8,
    "audio_cross_attention_dim": 32,
    "use_middle_indices_grid": True,
    "rope_type": "split",
    "frequencies_precision": "float64",
    "av_ca_timestep_scale_multiplier": 1000.0,
    "connector_num_layers": 1,
    "connector_num_attention_heads": 3,
    "connector_attention_head_dim": 16,
}
_2_3 = _2_0 | {
    "num_layers": 3,
    "apply_gated_attention": True,
    "cross_attention_adaln": True,
    "caption_proj_before_connector": True,
    "caption_projection_first_linear": False,
    "connector_apply_gated_attention": True,
    "connector_num_attention_heads": 4,
    "audio_connector_attention_head_dim": 8,
}
_2_5 = _2_3 | {
    "num_layers": 2,
    "num_attention_heads": 8,
    "cross_attention_dim": 128,
    "audio_num_attention_heads": 8,
    "audio_cross_attention_dim": 64,
    "connector_num_attention_heads": 8,
    "ff_bias": False,
    "use_keyframes_abs_pos_embedding": True,
}
CONFIGS: dict[str, dict[str, Any]] = {"video": _VIDEO, "2.0": _2_0, "2.3": _2_3, "2.5": _2_5}
# The released LTX-2.5, as changes to the tiny one.
FULL_SIZE = {
    "num_layers": 48,
    "num_attention_heads": 32,
    "attention_head_dim": 128,
    "cross_attention_dim": 4096,
    "audio_num_attention_heads": 32,
    "audio_attention_head_dim": 64,
    "audio_cross_attention_dim": 2048,
    "connector_num_layers": 8,
    "connector_num_attention_heads": 32,
    "connector_attention_head_dim": 128,
    "audio_connector_attention_head_dim": 64,
}


def empty_transformer(family: str, dtype: torch.dtype, device: torch.device | str, **changes: Any) -> Any:
    kind = LTXVModel if family == "video" else LTXAVModel
    return kind(**CONFIGS[family] | changes, dtype=dtype, device=device, operations=comfy.ops.disable_weight_init)


def transformer(family: str, **changes: Any) -> Any:
    return randomise(empty_transformer(family, torch.float32, "cpu", **changes))


def text_width(model: Any) -> int:
    """Channels of the `context` that a forward pass takes."""
    if not hasattr(model, "audio_inner_dim"):
        return int(model.caption_channels)
    return int(
        model.inner_dim + model.audio_inner_dim if model.caption_proj_before_connector else 2 * model.caption_channels
    )


def guided_call(model: Any, width: int = 3) -> dict[str, Any]:
    """Inputs of `_forward` that use most of a model: per-token timesteps, and a guide frame at reduced strength."""
    generator = torch.Generator().manual_seed(0)
    video, audio, context = (
        torch.randn(2, *shape, generator=generator)
        for shape in [(128, 3, 3, width), (8, 5, 16), (7, text_width(model))]
    )
    mask = torch.ones_like(video)
    mask[:, :, -1] = 0.3
    timesteps = mask[:, 0].flatten(1).unsqueeze(-1) * torch.tensor([0.9, 0.6]).view(2, 1, 1)
    starts = model.patchifier.get_latent_coords(1, 3, width, 2, "cpu") * 32
    with_audio = hasattr(model, "audio_inner_dim")
    return {
        "x": [video, audio] if with_audio else video,
        "timestep": timesteps,
        "a_timestep": torch.tensor([0.9, 0.6]),
        "context": context,
        "attention_mask": None,
        "denoise_mask": mask,
        "keyframe_idxs": starts,
        "guide_attention_entries": [{"pre_filter_count": 3 * width, "strength": 0.7}],
        "transformer_options": {},
    }
