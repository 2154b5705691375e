"""Architecture and sampling settings: the released values, overridden by a folder's `configs/` where it exists."""

import json
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

from ...parallel.weights.checkpoint import read_json

Settings = TypeVar("Settings", "PreviewConfig", "RefinerConfig", "Window", "Sampling")

TRAINING_STEPS = 1000


@dataclass(frozen=True)
class PreviewConfig:
    num_layers: int = 40
    width: int = 3072
    head_dim: int = 128
    num_kv_heads: int = 24
    video_channels: int = 48
    audio_channels: int = 64
    text_channels: int = 5120
    time_channels: int = 64
    mlp_factor: int = 4
    modal_layers: tuple[int, ...] = (0, 1, 38, 39)
    soft_cap: float = -1.0
    num_sinks: int = 1
    num_streams: int = 4
    expert_layers: tuple[int, ...] = tuple(range(2, 38))
    num_expert_heads: int = 12
    experts_per_head: int = 256
    top_k: int = 6
    route_scale: float = 4.9
    expert_width: int = 1280
    shared_width: int = 1280
    modal_width: int = 1280

    @property
    def num_heads(self) -> int:
        return self.width // self.head_dim

    @property
    def mlp_width(self) -> int:
        return self.width * self.mlp_factor * 2 // 3 // 128 * 128

    @property
    def num_experts(self) -> int:
        """Experts in one layer, over all expert heads."""
        return self.num_expert_heads * self.experts_per_head

    @property
    def expert_head_dim(self) -> int:
        return self.width // self.num_expert_heads


@dataclass(frozen=True)
class Window:
    """A video query sees the video keys whose block is within the radius of its own on every axis."""

    block_frames: int = 8
    block_side: int = 4
    frame_radius: int = 2
    row_radius: int = 2
    column_radius: int = 2
    full_layers: tuple[int, ...] = ()


@dataclass(frozen=True)
class RefinerConfig:
    num_layers: int = 30
    width: int = 4096
    head_dim: int = 128
    num_kv_heads: int = 8
    video_channels: int = 48
    audio_channels: int = 64
    text_channels: int = 5120
    modal_layers: tuple[int, ...] = (0, 1, 28, 29)
    window_layers: tuple[int, ...] = tuple(range(30))
    window: Window = field(default_factory=Window)

    @property
    def num_heads(self) -> int:
        return self.width // self.head_dim

    @property
    def mlp_width(self) -> int:
        return self.width * 8 // 3 // 4 * 4


@dataclass(frozen=True)
class Sampling:
    steps: int = 100
    shift: float = 7.0
    video_guidance: float = 5.0
    audio_guidance: float = 7.0
    refiner_steps: int = 5
    refiner_shift: float = 5.0
    refiner_guidance: float = 2.0
    noise_index: int = 220


@dataclass(frozen=True)
class Config:
    preview: PreviewConfig = field(default_factory=PreviewConfig)
    refiner: RefinerConfig = field(default_factory=RefinerConfig)
    sampling: Sampling = field(default_factory=Sampling)


# Our field name to its dotted key in the official files.
_SHARED_KEYS = {
    "num_layers": "num_layers",
    "width": "hidden_size",
    "head_dim": "head_dim",
    "num_kv_heads": "num_query_groups",
    "video_channels": "video_in_channels",
    "audio_channels": "audio_in_channels",
    "text_channels": "text_in_channels",
    "modal_layers": "mm_layers",
}
_PREVIEW_KEYS = {
    **{name: f"arch_config.{key}" for name, key in _SHARED_KEYS.items()},
    "time_channels": "evaluation_config.data_proxy_config.time_channel_dim",
    "mlp_factor": "arch_config.intermediate_factor",
    "soft_cap": "arch_config.attn_softcap",
    "num_sinks": "arch_config.attn_sinks.sink_token_num",
    "num_streams": "arch_config.mhc_config.num_stream",
    "expert_layers": "arch_config.moe_config.moe_layers",
    "num_expert_heads": "arch_config.moe_config.num_heads",
    "experts_per_head": "arch_config.moe_config.num_experts",
    "top_k": "arch_config.moe_config.top_k",
    "route_scale": "arch_config.moe_config.route_scale",
    "expert_width": "arch_config.moe_config.expert_intermediate_size",
    "shared_width": "arch_config.moe_config.shared_expert_intermediate_size",
    "modal_width": "arch_config.moe_config.modality_specific_expert_intermediate_size",
}
_REFINER_KEYS = {
    **{name: f"magi2_refiner_arch_config.{key}" for name, key in _SHARED_KEYS.items()},
    "window_layers": "magi2_refiner_arch_config.local_attn_layers",
}
_ATTENTION = "evaluation_config.magi2_refiner_data_proxy_config.attn_config"
_WINDOW_KEYS = {
    "block_frames": f"{_ATTENTION}.block_t_size",
    "block_side": f"{_ATTENTION}.block_size",
    "frame_radius": f"{_ATTENTION}.window.block_t_radius",
    "row_radius": f"{_ATTENTION}.window.block_h_radius",
    "column_radius": f"{_ATTENTION}.window.block_w_radius",
    "full_layers": f"{_ATTENTION}.window.full_attn_layers",
}
_PREVIEW_SAMPLING_KEYS = {
    "steps": "evaluation_config.num_inference_steps",
    "shift": "evaluation_config.shift",
    "video_guidance": "evaluation_config.video_txt_guidance_scale",
    "audio_guidance": "evaluation_config.audio_txt_guidance_scale",
}
_REFINER_SAMPLING_KEYS = {
    "refiner_steps": "evaluation_config.magi2_refiner_num_inference_steps",
    "refiner_shift": "evaluation_config.magi2_refiner_shift",
    "refiner_guidance": "evaluation_config.magi2_refiner_video_txt_guidance_scale",
    "noise_index": "evaluation_config.magi2_refiner_noise_value",
}
# Switches of the official code that change the video, with the one position that is implemented here.
_FIXED = {
    "arch_config.activation_type": "swiglu7",
    "arch_config.attn_gating.enable": True,
    "arch_config.attn_sinks.enable": True,
    "arch_config.mhc_config.enable": True,
    "arch_config.moe_config.score_func": "sigmoid",
    "arch_config.moe_config.route_norm": True,
    "evaluation_config.fps": 12.5,
    "evaluation_config.vae_stride": [8, 16, 16],
    "evaluation_config.use_negative_prompt": True,
    "evaluation_config.use_turbo_vae": True,
    "evaluation_config.use_cfg_trick": False,
    "evaluation_config.use_dynamic_cfg": False,
    "evaluation_config.use_skimmed_cfg_linear": False,
    "evaluation_config.use_ref_for_uncond": True,
    "evaluation_config.cfg_rescale": 0.0,
    "evaluation_config.ref_image_type": "original",
    "evaluation_config.data_proxy_config.t_patch_size": 1,
    "evaluation_config.data_proxy_config.patch_size": 1,
    "evaluation_config.data_proxy_config.add_time_token": False,
    "evaluation_config.data_proxy_config.spatial_rope_interpolation": "extra",
    "magi2_refiner_arch_config.activation_type": "swiglu7",
    "magi2_refiner_arch_config.enable_attn_gating": True,
    "magi2_refiner_arch_config.post_norm_layers": [],
    "evaluation_config.magi2_refiner_audio_noise_scale": -1.0,
    "evaluation_config.magi2_refiner_data_proxy_config.t_patch_size": 1,
    "evaluation_config.magi2_refiner_data_proxy_config.patch_size": 1,
    "evaluation_config.magi2_refiner_data_proxy_config.spatial_rope_interpolation": "extra",
    "evaluation_config.magi2_refiner_data_proxy_config.magi2_refiner_condition_input": "none",
    f"{_ATTENTION}.mode": "window",
    f"{_ATTENTION}.window.level": "block",
    f"{_ATTENTION}.window.block_mode": "grid",
}


def read_config(folder: Path) -> Config:
    """The settings of the checkpoint in `folder`."""
    config = Config()
    with _official_file(folder / "configs" / "magi2_preview.json") as values:
        inherited = values
        preview = _override(config.preview, _PREVIEW_KEYS, values)
        sampling = _override(config.sampling, _PREVIEW_SAMPLING_KEYS, values)
        _check_heads(preview)
        if preview.width % preview.num_expert_heads or preview.top_k > preview.experts_per_head:
            raise ValueError("the expert heads must divide hidden_size, and top_k cannot exceed num_experts")
    with _official_file(folder / "configs" / "magi2_refiner.json") as values:
        for key in (*_PREVIEW_KEYS.values(), *_PREVIEW_SAMPLING_KEYS.values()):
            # The official code would sample another preview when it is going to refine.
            if key in values and values[key] != inherited.get(key):
                raise ValueError(f"{key} is a setting of the preview, which is read only from magi2_preview.json")
        values = inherited | values
        refiner = _override(config.refiner, _REFINER_KEYS, values)
        refiner = replace(refiner, window=_override(refiner.window, _WINDOW_KEYS, values))
        sampling = _override(sampling, _REFINER_SAMPLING_KEYS, values)
        _check_heads(refiner)
        if sampling.noise_index >= TRAINING_STEPS:
            raise ValueError(f"{_REFINER_SAMPLING_KEYS['noise_index']} must be below {TRAINING_STEPS}")
    return Config(preview, refiner, sampling)


@contextmanager
def _official_file(path: Path) -> Iterator[dict[str, Any]]:
    """The file's values by dotted key, none if it is absent. Errors raised in the block gain the file's name."""
    values = dict(_flatten(read_json(path))) if path.exists() else {}
    try:
        for key, supported in _FIXED.items():
            if values.get(key, supported) != supported:
                raise ValueError(f"{key} is {json.dumps(values[key])}, and only {json.dumps(supported)} is supported")
        yield values
    except ValueError as error:
        raise ValueError(f"{path}: {error}. Correct the file, or remove it to use the released settings.") from None


def _flatten(tree: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in tree.items():
        if isinstance(value, dict):
            yield from _flatten(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def _override(settings: Settings, keys: Mapping[str, str], values: Mapping[str, Any]) -> Settings:
    changes: dict[str, Any] = {}
    for name, key in keys.items():
        if key not in values:
            continue
        value, kind = values[key], type(getattr(settings, name))
        if kind is tuple:
            wanted, fits = "a list of layers", isinstance(value, list) and all(type(item) is int for item in value)
        elif kind is int:
            least = 0 if name.endswith(("radius", "index")) else 1
            wanted, fits = f"a whole number from {least} up", type(value) is int and value >= least
        else:
            wanted, fits = "a finite number", type(value) in (int, float) and math.isfinite(value)
        if not fits:
            raise ValueError(f"{key} is {json.dumps(value)}, and must be {wanted}")
        changes[name] = kind(value)
    return replace(settings, **changes)


def _check_heads(config: PreviewConfig | RefinerConfig) -> None:
    if config.width % config.head_dim or config.num_heads % config.num_kv_heads:
        raise ValueError(
            f"hidden_size {config.width} does not split into heads of {config.head_dim} "
            f"in {config.num_kv_heads} query groups"
        )
