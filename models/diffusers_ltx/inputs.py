"""The arguments of diffusers' LTX transformers: which follow the batch, which the video tokens, and what they cost."""

from __future__ import annotations

from typing import Any

from ...parallel.attention.patterns import Band, Bands, Pattern, full
from ...parallel.estimate import Workload
from ...parallel.group import take
from ...parallel.layout import Layout
from ..costs import Activations, ltx_workload

Arguments = dict[str, Any]

# Flattened by the model, so any shape with one value per sample, or per token of each sample, is allowed.
_TIMESTEPS = ("timestep", "audio_timestep", "sigma", "audio_sigma")
_TOKEN_DIMS = {"hidden_states": 1, "timestep": 1, "video_coords": 2, "video_keyframes_mask": 1}
MASKS = ("encoder_attention_mask", "audio_encoder_attention_mask", "video_self_attention_mask")
# The same at every step of a run.
CONDITIONING = (
    *MASKS,
    "encoder_hidden_states",
    "audio_encoder_hidden_states",
    "video_coords",
    "audio_coords",
    "video_keyframes_mask",
)
_PER_SAMPLE = {*_TIMESTEPS, *_TOKEN_DIMS, *CONDITIONING, "audio_hidden_states", "perturbation_mask"}
KNOWN = _PER_SAMPLE | {
    "num_frames",
    "height",
    "width",
    "fps",
    "rope_interpolation_scale",
    "audio_num_frames",
    "isolate_modalities",
    "spatio_temporal_guidance_blocks",
    "use_cross_timestep",
    "attention_kwargs",
}

_VIDEO = Activations(16.1, 17.4, 28.0, 17.0, relay_whole=4.7, own_per_timestep=13)
_AUDIO_VIDEO = Activations(18.0, 17.2, 24.2, 18.6, relay_whole=2, own_per_timestep=19)


def with_defaults(model: Any, arguments: Arguments) -> Arguments:
    """Spell out what the model would derive from the whole sequence, before a part of it hides that."""
    arguments = dict(arguments)
    hidden = arguments["hidden_states"]
    if "audio_hidden_states" in arguments:
        if arguments.get("audio_timestep") is None:
            arguments["audio_timestep"] = arguments["timestep"]
        if arguments.get("video_coords") is None:
            grid = [arguments[name] for name in ("num_frames", "height", "width")]
            rate = {"fps": arguments["fps"]} if "fps" in arguments else {}
            arguments["video_coords"] = model.rope.prepare_video_coords(len(hidden), *grid, hidden.device, **rate)
    for name in _TIMESTEPS:
        if arguments.get(name) is not None:
            arguments[name] = arguments[name].reshape(len(hidden), -1)
    return arguments


def for_samples(arguments: Arguments, samples: range) -> Arguments:
    batch = len(arguments["hidden_states"])
    return {
        name: take(value, 0, samples) if name in _PER_SAMPLE and value is not None and len(value) == batch else value
        for name, value in arguments.items()
    }


def for_tokens(arguments: Arguments, tokens: range) -> Arguments:
    """Everything that the model prepares per token is a function of that token alone, so cutting first is exact."""
    total = arguments["hidden_states"].shape[1]
    return arguments | {
        name: take(value, dim, tokens)
        for name, dim in _TOKEN_DIMS.items()
        if (value := arguments.get(name)) is not None and value.shape[dim] == total
    }


def pop_pattern(arguments: Arguments) -> Pattern:
    """Take out the video self-attention mask, which spans all ranks, as the bias that the model would make."""
    mask = arguments.pop("video_self_attention_mask", None)
    if mask is None:
        return full
    hidden = arguments["hidden_states"]
    everything = range(hidden.shape[1])
    return Bands([Band(everything, everything, (1 - mask.to(hidden.dtype)).mul_(-10000.0).unsqueeze(1))])


def workload(config: Any, arguments: Arguments) -> Workload:
    hidden, audio = arguments["hidden_states"], arguments.get("audio_hidden_states")
    return ltx_workload(
        *hidden.shape[:2],
        heads=config.num_attention_heads,
        head_dim=config.attention_head_dim,
        blocks=config.num_layers,
        text_tokens=arguments["encoder_hidden_states"].shape[1],
        audio_width=0 if audio is None else config.audio_num_attention_heads * config.audio_attention_head_dim,
        audio_tokens=0 if audio is None else audio.shape[1],
        element_size=hidden.element_size(),
    )


def activation_bytes(config: Any, arguments: Arguments, layout: Layout) -> int:
    """The most device memory that a call takes on one rank, beside the weights."""
    counts = _AUDIO_VIDEO if "audio_hidden_states" in arguments else _VIDEO
    work, text_tokens = workload(config, arguments), arguments["encoder_hidden_states"].shape[1]
    total = counts.peak_bytes(work, layout, text_tokens, arguments["timestep"].numel() > work.batch)
    mask = arguments.get("video_self_attention_mask")
    # The mask, the bias that is made of it, and the part of that which a ring copies.
    return total if mask is None else total + mask.numel() * (mask.element_size() + 2 * work.element_size)
