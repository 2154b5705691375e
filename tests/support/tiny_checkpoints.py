"""Tiny checkpoints of every LTX family, which ComfyUI's stock loaders accept. Runs inside ComfyUI."""

import json

import comfy.ops
import torch
from comfy.ldm.lightricks.latent_upsampler import LatentUpsampler
from comfy.ldm.lightricks.vae.audio_vae import AudioVAE
from comfy.quant_ops import QuantizedTensor

from splitreel.benchmarks import ltx_files
from splitreel.benchmarks.ltx_files import PREFIX, save, video_vae, weights_of, write_video_vae
from splitreel.comfyui.families.ltx import tiny as ltx_tiny

_VAE_2_0 = {name: value for name, value in ltx_files.VAE_CONFIGS["2.3"].items() if name != "spatial_padding_mode"}
_VAE_2_0["decoder_blocks"] = ltx_files.stages(*[("compress_all", {"residual": True, "multiplier": 2})] * 3)
VAE_CONFIGS = ltx_files.VAE_CONFIGS | {"video": _VAE_2_0 | {"timestep_conditioning": True}, "2.0": _VAE_2_0}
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


def write_all(models):
    """Every family, quantised twins, a LoRA and a latent upscaler, each in its folder below `models`."""
    audio = {
        name.replace("autoencoder.", "audio_vae.", 1): weight
        for name, weight in weights_of(ltx_tiny.randomise(AudioVAE({"config": _AUDIO})), "").items()
    }
    for family, name in [("video", "video-0.9.5"), ("2.0", "2.0"), ("2.3", "2.3")]:
        weights = weights_of(ltx_tiny.transformer(family), PREFIX) | video_vae(family, VAE_CONFIGS[family], "vae.")
        config = {"transformer": ltx_tiny.CONFIGS[family], "vae": VAE_CONFIGS[family]}
        if family != "video":
            weights, config = weights | audio, config | _AUDIO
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
    save(models / "vae/tiny-ltx-2.5-audio-vae.safetensors", audio, _AUDIO)

    sizes = {"in_channels": 128, "mid_channels": 32, "num_blocks_per_stage": 1, "dims": 3, "spatial_upsample": True}
    upscaler = ltx_tiny.randomise(LatentUpsampler.from_config(sizes, comfy.ops.disable_weight_init))
    save(models / "latent_upscale_models/tiny-ltx-upscaler.safetensors", weights_of(upscaler, ""), sizes)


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
