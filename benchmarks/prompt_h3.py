"""MiniMax H3's whole prompt: a video from a text and a first frame.

Its vision tower and its audio VAE have no small form. So the frame goes in as a guide, and the sound is not decoded.
"""

from __future__ import annotations

from pathlib import Path

from . import h3_files, h3_vae_files, text_files
from .prompt_graph import Graph, Link, output

_BLOCKS = 2
_VIDEOS = {1: (864, 480, 124), 4: (448, 256, 124)}  # by scale
_SMALL_VIDEO = (64, 64, 5)
_VAES = {1: h3_vae_files.RELEASED, 4: h3_vae_files.SCALE | {"ViT3DDecoder": {"num_layers": 2, "heads": 4}}}


def video_size(scale: int) -> tuple[int, int, int]:
    return _VIDEOS.get(scale, _SMALL_VIDEO)


def write_transformer(models: Path, scale: int) -> int:
    """Returns the width of its text."""
    divisor, head = min(scale, 16), max(128 // scale, 16)
    sizes = {"hidden_size": 5376 // divisor, "ffn_hidden_size": 14336 // divisor, "text_dim": 5120 // divisor}
    sizes |= {"num_attention_heads": 56, "attention_head_dim": head, "rope_inv_freq_len": head // 8}
    path = models / "diffusion_models/h3.safetensors"
    h3_files.write_transformer(path, **sizes, **h3_files.CURVES, num_layers=_BLOCKS)
    return sizes["text_dim"]


def write(models: Path, scale: int) -> None:
    text_files.write_qwen(models / "text_encoders/qwen.safetensors", write_transformer(models, scale), 4 * _BLOCKS)
    h3_vae_files.write_vae(models / "vae/h3.safetensors", _VAES.get(scale, h3_vae_files.TINY))


def build(graph: Graph, scale: int) -> dict[str, Link]:
    width, height, frames = _SMALL_VIDEO if graph.is_small else video_size(scale)
    model, vae, clip = graph.launched(
        model=graph.UNETLoader(unet_name="h3.safetensors", weight_dtype="default"),
        vae=graph.BenchLoadSizedVAE(vae_name="h3.safetensors", devices=graph.devices or ""),
        clip=graph.BenchLoadClip(clip_name="qwen.safetensors", tokens=1),
    )
    image = graph.image()
    graph.stage = "text"
    text = graph.MiniMaxH3ImageToVideo(
        clip=clip, vae=vae, prompt=graph.text(512 // scale), width=width, height=height, length=frames
    )
    graph.stage = "encode"
    guided = graph.MiniMaxH3AddGuide(positive=text, latent=output(text, 1), vae=vae, image=image, frame_idx=0)
    graph.stage = "first stage"
    sampled = graph.KSampler(
        model=model,
        positive=guided,
        negative=guided,
        latent_image=output(text, 1),
        seed=graph.number,
        steps=8 if scale == 1 else 2,
        cfg=1.0,
        denoise=1.0,
        sampler_name="euler",
        scheduler="simple",
    )
    graph.stage = "decode"
    return {"images": graph.VAEDecode(samples=sampled, vae=vae)}
