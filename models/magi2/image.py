"""The reference image of image-to-video: its size, and its latent from the Wan2.2 VAE's encoder."""

import re
from pathlib import Path

import numpy as np
import torch
from diffusers import AutoencoderKLWan
from PIL import Image
from torch import Tensor, nn

from ...parallel.weights.checkpoint import assign_weights, map_pickle
from .latents import whiten

# Wan's names to diffusers', applied in order.
_RENAMES = (
    (r"^conv1\.", "quant_conv."),
    (r"^encoder\.conv1\.", "encoder.conv_in."),
    (r"\.head\.0\.", ".norm_out."),
    (r"\.head\.2\.", ".conv_out."),
    (r"\.middle\.0\.", ".mid_block.resnets.0."),
    (r"\.middle\.1\.", ".mid_block.attentions.0."),
    (r"\.middle\.2\.", ".mid_block.resnets.1."),
    (r"\.downsamples\.(\d+)\.downsamples\.2\.", r".down_blocks.\1.downsampler."),
    (r"\.downsamples\.(\d+)\.downsamples\.", r".down_blocks.\1.resnets."),
    (r"\.residual\.0\.", ".norm1."),
    (r"\.residual\.2\.", ".conv1."),
    (r"\.residual\.3\.", ".norm2."),
    (r"\.residual\.6\.", ".conv2."),
    (r"\.shortcut\.", ".conv_shortcut."),
)
_RELEASED_WIDTH = 160


def fit_image(image: Image.Image, width: int, height: int) -> Tensor:
    """Pixels [1, 3, 1, h, w] in [-1, 1]. The image keeps its own shape and takes the clip's long side."""
    scale = max(width, height) / max(image.size)
    canvas_size = [max(width, height) if side == max(image.size) else int(side * scale) for side in image.size]
    if min(canvas_size) < 32:
        raise ValueError(
            f"The {image.width}x{image.height} image would be under 32 pixels on its short side in a "
            f"{width}x{height} clip. Crop it closer to the clip's shape."
        )
    # Truncating the short side can leave the picture a pixel or two short of the canvas.
    fit = min(canvas_size[0] / image.width, canvas_size[1] / image.height)
    picture = image.convert("RGB").resize(
        (round(image.width * fit), round(image.height * fit)), Image.Resampling.LANCZOS
    )
    canvas = Image.new("RGB", (canvas_size[0], canvas_size[1]), "white")
    canvas.paste(picture, ((canvas.width - picture.width) // 2, (canvas.height - picture.height) // 2))
    canvas = canvas.resize((canvas.width // 32 * 32, canvas.height // 32 * 32), Image.Resampling.LANCZOS)
    pixels = torch.from_numpy(np.array(canvas)).permute(2, 0, 1) / 255 * 2 - 1
    return pixels.bfloat16().float()[None, :, None]


def load_image_encoder(folder: Path) -> nn.Module:
    """The encoding half of the VAE in `vae/`, checked."""
    path = folder / "Wan2.2_VAE.pth"
    stored = map_pickle(path)
    tensors = {_rename(name): tensor for name, tensor in stored.items() if name.startswith(("encoder.", "conv1."))}
    first = tensors.get("encoder.conv_in.weight")
    with torch.device("meta"):
        vae = AutoencoderKLWan(
            base_dim=_RELEASED_WIDTH if first is None else len(first),
            z_dim=48,
            is_residual=True,
            in_channels=12,
            out_channels=12,
            patch_size=2,
            scale_factor_spatial=16,
        )
    vae.decoder = vae.post_quant_conv = None
    return assign_weights(vae, tensors, path)


def encode_image(vae: AutoencoderKLWan, pixels: Tensor) -> Tensor:
    """The whitened latent [1, 48, 1, h / 16, w / 16]."""
    return whiten(vae.encode(pixels).latent_dist.mode())


def _rename(name: str) -> str:
    for pattern, replacement in _RENAMES:
        name = re.sub(pattern, replacement, name)
    return name
