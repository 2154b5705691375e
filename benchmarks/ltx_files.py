"""Tiny checkpoints in the layouts of the released files, which ComfyUI's stock loaders accept."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import comfy.ops
import torch
from comfy.ldm.lightricks.latent_upsampler import LatentUpsampler
from comfy.ldm.lightricks.vae.audio_vae import AudioVAE
from comfy.ldm.lightricks.vae.causal_video_autoencoder import VideoVAE
from comfy.ldm.lightricks.vae.na_diffusion_decoder import CausalDiffusionVAE
from comfy.quant_ops import QuantizedTensor
from safetensors.torch import save_file

from ..models.comfyui import ltx_tiny

_PREFIX = "model.diffusion_model."
Tensors = dict[str, torch.Tensor]


def _stages(*steps: tuple[str, dict[str, Any]]) -> list[Any]:
    """`steps`, with one residual layer before, between and after."""
    residual = ("res_x", {"num_layers": 1})
    return [residual, *(stage for step in steps for stage in (step, residual))]


_ENCODER = _stages(
    ("compress_space_res", {"multiplier": 2}),
    ("compress_time_res", {"multiplier": 2}),
    *[("compress_all_res", {"multiplier": 1})] * 2,
)
_CONV_VAE = {
    "dims": 3,
    "in_channels": 3,
    "out_channels": 3,
    "latent_channels": 128,
    "norm_layer": "pixel_norm",
    "patch_size": 4,
    "latent_log_var": "uniform",
    "causal_decoder": False,
    "encoder_base_channels": 4,
    "encoder_blocks": _ENCODER,
    "decoder_base_channels": 4,
    "decoder_blocks": _stages(*[("compress_all", {"residual": True, "multiplier": 2})] * 3),
}
_2_3_STEPS = [("compress_space", 2), ("compress_time", 2), ("compress_all", 1), ("compress_all", 2)]
VAE_CONFIGS: dict[str, dict[str, Any]] = {
    "video": _CONV_VAE | {"timestep_conditioning": True},
    "2.0": _CONV_VAE | {"timestep_conditioning": False},
    "2.3": _CONV_VAE
    | {
        "timestep_conditioning": False,
        "spatial_padding_mode": "zeros",
        "decoder_blocks": _stages(*[(kind, {"multiplier": multiplier}) for kind, multiplier in _2_3_STEPS]),
    },
    "2.5": {
        "model_output_type": "x0",
        "encoder": {"out_channels": 128, "blocks": _ENCODER, "base_channels": 4, "latent_log_var": "constant"},
        "decoder": {
            "head_dim": 16,
            "stage_channels": [64, 64, 32, 32, 32],
            "stage_depths": [1, 1, 1, 1, 2],
            "stage_kernels": [[3, 3, 3], [3, 3, 3], [3, 5, 5], [3, 5, 5], [5, 5, 5]],
            "upsamples": [[[1, 2, 2], 1], [[2, 1, 1], 2], [[2, 2, 2], 1], [[2, 2, 2], 1]],
            "stage5_kernel": [5, 5, 5],
            "t_emb_dim": 32,
            "default_num_inference_steps": 1,
        },
    },
}
_SPECTROGRAM_NETWORK = {
    "double_z": True,
    "mel_bins": 64,
    "z_channels": 8,
    "resolution": 256,
    "in_channels": 2,
    "out_ch": 2,
    "ch": 4,
    "ch_mult": [1, 2, 4],
    "num_res_blocks": 1,
    "attn_resolutions": [],
    "mid_block_add_attention": False,
    "norm_type": "pixel",
    "causality_axis": "height",
}
_AUDIO = {
    "audio_vae": {
        "model": {"params": {"sampling_rate": 16000, "ddconfig": _SPECTROGRAM_NETWORK}},
        "preprocessing": {"stft": {"filter_length": 1024, "hop_length": 160}},
    },
    "vocoder": {
        "upsample_initial_channel": 64,
        "upsample_rates": [6, 5, 2, 2, 2],
        "upsample_kernel_sizes": [16, 15, 8, 4, 4],
        "resblock": "1",
        "resblock_kernel_sizes": [3],
        "resblock_dilation_sizes": [[1, 3, 5]],
        "stereo": True,
    },
}


def write_transformer(path: Path, family: str, **changes: Any) -> None:
    _save(
        path,
        _weights(ltx_tiny.transformer(family, **changes), _PREFIX),
        {"transformer": ltx_tiny.CONFIGS[family] | changes},
    )


def write_video_vae(path: Path, family: str, config: dict[str, Any] | None = None) -> None:
    config = config or VAE_CONFIGS[family]
    _save(path, _video_vae(family, config, ""), {"vae": config})


def write_all(models: Path) -> None:
    """Every family, quantised twins, a LoRA and a latent upscaler, each in its folder below `models`."""
    audio = {
        name.replace("autoencoder.", "audio_vae.", 1): weight
        for name, weight in _weights(ltx_tiny.randomise(AudioVAE({"config": _AUDIO})), "").items()
    }
    for family, name in [("video", "video-0.9.5"), ("2.0", "2.0"), ("2.3", "2.3")]:
        weights = _weights(ltx_tiny.transformer(family), _PREFIX) | _video_vae(family, VAE_CONFIGS[family], "vae.")
        config = {"transformer": ltx_tiny.CONFIGS[family], "vae": VAE_CONFIGS[family]}
        if family != "video":
            weights, config = weights | audio, config | _AUDIO
        _save(models / f"checkpoints/tiny-ltx-{name}.safetensors", weights, config)
    _save(models / "checkpoints/tiny-ltx-2.3-fp8.safetensors", _quantised(weights, int8=False), config)

    weights, config = _weights(ltx_tiny.transformer("2.5"), _PREFIX), {"transformer": ltx_tiny.CONFIGS["2.5"]}
    _save(models / "diffusion_models/tiny-ltx-2.5-transformer.safetensors", weights, config)
    _save(models / "diffusion_models/tiny-ltx-2.5-transformer-int8.safetensors", _quantised(weights, int8=True), config)
    _save(models / "loras/tiny-ltx-2.5-lora.safetensors", _lora(weights), {}, reference_downscale_factor="2")
    # Deep enough that a part of it can be offloaded: two blocks are always in transit.
    weights = _weights(ltx_tiny.transformer("2.5", num_layers=10), _PREFIX)
    config = {"transformer": ltx_tiny.CONFIGS["2.5"] | {"num_layers": 10}}
    _save(models / "diffusion_models/tiny-ltx-2.5-deep.safetensors", weights, config)
    _save(models / "diffusion_models/tiny-ltx-2.5-deep-int8.safetensors", _quantised(weights, int8=True), config)
    write_video_vae(models / "vae/tiny-ltx-2.5-video-vae.safetensors", "2.5")
    _save(models / "vae/tiny-ltx-2.5-audio-vae.safetensors", audio, _AUDIO)

    sizes = {"in_channels": 128, "mid_channels": 32, "num_blocks_per_stage": 1, "dims": 3, "spatial_upsample": True}
    upscaler = ltx_tiny.randomise(LatentUpsampler.from_config(sizes, comfy.ops.disable_weight_init))
    _save(models / "latent_upscale_models/tiny-ltx-upscaler.safetensors", _weights(upscaler, ""), sizes)


def _video_vae(family: str, config: dict[str, Any], prefix: str) -> Tensors:
    vae = CausalDiffusionVAE(config=config) if family == "2.5" else VideoVAE(config=config)
    return _weights(ltx_tiny.randomise(vae), prefix)


def _weights(module: torch.nn.Module, prefix: str) -> Tensors:
    return {prefix + name: weight.to(torch.bfloat16).contiguous() for name, weight in module.state_dict().items()}


def _block_linears(weights: Tensors) -> list[str]:
    return [
        name.removesuffix(".weight")
        for name, weight in weights.items()
        if ".transformer_blocks." in name and name.endswith(".weight") and weight.ndim == 2
    ]


def _quantised(weights: Tensors, int8: bool) -> Tensors:
    weights = dict(weights)
    for layer in _block_linears(weights):
        plain = weights[f"{layer}.weight"].float()
        if int8:
            options = {"convrot": True, "convrot_groupsize": 64}
            packed = QuantizedTensor.from_float(plain, "TensorWiseINT8Layout", per_channel=True, **options)
        else:
            options, packed = {}, QuantizedTensor.from_float(plain, "TensorCoreFP8E4M3Layout", scale="recalculate")
            weights[f"{layer}.input_scale"] = torch.tensor(0.05)
        description = json.dumps({"format": "int8_tensorwise" if int8 else "float8_e4m3fn", **options})
        weights |= packed.state_dict(f"{layer}.weight")
        weights[f"{layer}.comfy_quant"] = torch.tensor(list(description.encode()), dtype=torch.uint8)
    return weights


def _lora(weights: Tensors) -> Tensors:
    """Rank 4 on the blocks, and on one layer before them and one in a text connector."""
    generator, lora = torch.Generator().manual_seed(1), {}
    outside = ["patchify_proj", "video_embeddings_connector.transformer_1d_blocks.0.attn1.to_v"]
    for layer in _block_linears(weights) + [_PREFIX + name for name in outside]:
        rows, columns = weights[f"{layer}.weight"].shape
        for half, shape in (("A", (4, columns)), ("B", (rows, 4))):
            lora[f"{layer.removeprefix('model.')}.lora_{half}.weight"] = 0.1 * torch.randn(shape, generator=generator)
    return lora


def _save(path: Path, weights: Tensors, config: dict[str, Any], **metadata: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    save_file(weights, path, {"config": json.dumps(config), **metadata})
