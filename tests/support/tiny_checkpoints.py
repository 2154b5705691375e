"""Tiny checkpoints of every LTX family, which ComfyUI's stock loaders accept. Runs inside ComfyUI."""

import json

import torch
from comfy.quant_ops import QuantizedTensor

from splitreel.benchmarks import ltx_files
from splitreel.benchmarks.ltx_files import PREFIX, save, video_vae, weights_of, write_video_vae
from splitreel.benchmarks.ltx_small_files import AUDIO_CONFIG, audio_vae, write_upscaler
from splitreel.comfyui.families.ltx import tiny as ltx_tiny

_VAE_2_0 = {name: value for name, value in ltx_files.VAE_CONFIGS["2.3"].items() if name != "spatial_padding_mode"}
_VAE_2_0["decoder_blocks"] = ltx_files.stages(*[("compress_all", {"residual": True, "multiplier": 2})] * 3)
VAE_CONFIGS = ltx_files.VAE_CONFIGS | {"video": _VAE_2_0 | {"timestep_conditioning": True}, "2.0": _VAE_2_0}


def write_all(models):
    """Every family, quantised twins, a LoRA and a latent upscaler, each in its folder below `models`."""
    audio = audio_vae()
    for family, name in [("video", "video-0.9.5"), ("2.0", "2.0"), ("2.3", "2.3")]:
        weights = weights_of(ltx_tiny.transformer(family), PREFIX) | video_vae(family, VAE_CONFIGS[family], "vae.")
        config = {"transformer": ltx_tiny.CONFIGS[family], "vae": VAE_CONFIGS[family]}
        if family != "video":
            weights, config = weights | audio, config | AUDIO_CONFIG
        save(models / f"checkpoints/tiny-ltx-{name}.safetensors", weights, config)
    save(models / "checkpoints/tiny-ltx-2.3-fp8.safetensors", _quantised(weights, int8=False), config)

    weights, config = weights_of(ltx_tiny.transformer("2.5"), PREFIX), {"transformer": ltx_tiny.CONFIGS["2.5"]}
    save(models / "diffusion_models/tiny-ltx-2.5-transformer.safetensors", weights, config)
    save(models / "diffusion_models/tiny-ltx-2.5-transformer-int8.safetensors", _quantised(weights, int8=True), config)
    save(models / "loras/tiny-ltx-2.5-lora.safetensors", _lora(weights), {}, reference_downscale_factor="2")
    other = weights_of(ltx_tiny.randomise(ltx_tiny.transformer("2.5"), seed=1), PREFIX)
    save(models / "diffusion_models/tiny-ltx-2.5-other.safetensors", other, config)
    # Deep enough that a part of it can be offloaded: two blocks are always in transit.
    weights = weights_of(ltx_tiny.transformer("2.5", num_layers=10), PREFIX)
    config = {"transformer": ltx_tiny.CONFIGS["2.5"] | {"num_layers": 10}}
    save(models / "diffusion_models/tiny-ltx-2.5-deep.safetensors", weights, config)
    save(models / "diffusion_models/tiny-ltx-2.5-deep-int8.safetensors", _quantised(weights, int8=True), config)
    write_video_vae(models / "vae/tiny-ltx-2.5-video-vae.safetensors", "2.5", VAE_CONFIGS["2.5"])
    save(models / "vae/tiny-ltx-2.5-audio-vae.safetensors", audio, AUDIO_CONFIG)

    write_upscaler(models / "latent_upscale_models/tiny-ltx-upscaler.safetensors", 32)


def _block_linears(weights):
    return [
        name.removesuffix(".weight")
        for name, weight in weights.items()
        if ".transformer_blocks." in name and name.endswith(".weight") and weight.ndim == 2
    ]


def _quantised(weights, int8):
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


def _lora(weights):
    """Rank 4 on the blocks, and on one layer before them and one in a text connector."""
    generator, lora = torch.Generator().manual_seed(1), {}
    outside = ["patchify_proj", "video_embeddings_connector.transformer_1d_blocks.0.attn1.to_v"]
    for layer in _block_linears(weights) + [PREFIX + name for name in outside]:
        rows, columns = weights[f"{layer}.weight"].shape
        for half, shape in (("A", (4, columns)), ("B", (rows, 4))):
            lora[f"{layer.removeprefix('model.')}.lora_{half}.weight"] = 0.1 * torch.randn(shape, generator=generator)
    return lora
