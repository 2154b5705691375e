"""LTX's audio VAE and latent upscaler, small and random, as ComfyUI's stock loaders accept them."""

from __future__ import annotations

from pathlib import Path

import comfy.ops
from comfy.ldm.lightricks.latent_upsampler import LatentUpsampler
from comfy.ldm.lightricks.vae.audio_vae import AudioVAE

from ..comfyui.families.ltx.tiny import randomise
from .ltx_files import Tensors, save, weights_of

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
AUDIO_CONFIG = {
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


def audio_vae() -> Tensors:
    weights = weights_of(randomise(AudioVAE({"config": AUDIO_CONFIG})), "")
    return {name.replace("autoencoder.", "audio_vae.", 1): weight for name, weight in weights.items()}


def write_upscaler(path: Path, width: int) -> None:
    sizes = {"in_channels": 128, "mid_channels": width, "num_blocks_per_stage": 1, "dims": 3, "spatial_upsample": True}
    save(path, weights_of(randomise(LatentUpsampler.from_config(sizes, comfy.ops.disable_weight_init)), ""), sizes)
