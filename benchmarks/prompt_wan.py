"""Wan's whole prompt: 2.2's image-to-video job in eight steps, four by each expert."""

from __future__ import annotations

from pathlib import Path

from . import text_files, wan_files
from .prompt_graph import Graph, Link, output

_BLOCKS, _STEPS = 3, 4
_EXPERTS = {"first stage": "wan-high.safetensors", "second stage": "wan-low.safetensors"}
# By scale. With a quarter of the tokens, even the narrowest VAE would take a CPU a minute.
_VIDEOS = {1: (832, 480, 81), 4: (160, 96, 49)}
_SMALL_VIDEO = (64, 64, 5)


def write(models: Path, scale: int) -> None:
    sizes = {name: wan_files.FULL_SIZE[name] // min(scale, 16) for name in ("dim", "ffn_dim", "text_dim")}
    sizes |= {"num_heads": 40, "num_layers": _BLOCKS, "in_dim": 36}
    for seed, name in enumerate(_EXPERTS.values()):
        wan_files.write_transformer(models / "diffusion_models" / name, seed=seed, **sizes)
    text_files.write_umt5(models / "text_encoders/umt5.safetensors", sizes["text_dim"], 4 * _BLOCKS)
    wan_files.write_vae(models / "vae/wan.safetensors", width=96 if scale == 1 else 4)


def build(graph: Graph, scale: int) -> dict[str, Link]:
    width, height, frames = _SMALL_VIDEO if graph.is_small else _VIDEOS.get(scale, _SMALL_VIDEO)
    tokens = 512 // scale
    high, low = (graph.UNETLoader(unet_name=name, weight_dtype="default") for name in _EXPERTS.values())
    high, vae, clip = graph.launched(
        model=high,
        vae=graph.VAELoader(vae_name="wan.safetensors"),
        clip=graph.BenchLoadClip(clip_name="umt5.safetensors", tokens=tokens),
    )
    models = [graph.ModelSamplingSD3(model=model, shift=5.0) for model in (high, *graph.launched(model=low))]
    image = graph.image()
    graph.stage = "text"
    positive, negative = (graph.CLIPTextEncode(clip=clip, text=text) for text in (graph.text(tokens), "blurry"))
    graph.stage = "encode"
    size = {"width": width, "height": height, "length": frames, "batch_size": 1}
    positive = graph.WanImageToVideo(positive=positive, negative=negative, vae=vae, start_image=image, **size)
    latent = output(positive, 2)
    for number, (graph.stage, model) in enumerate(zip(_EXPERTS, models, strict=True)):
        latent = graph.KSamplerAdvanced(
            model=model,
            positive=positive,
            negative=output(positive, 1),
            latent_image=latent,
            add_noise="disable" if number else "enable",
            return_with_leftover_noise="enable",
            noise_seed=graph.number,
            steps=2 * _STEPS,
            start_at_step=_STEPS * number,
            end_at_step=_STEPS * (number + 1),
            cfg=1.0,
            sampler_name="euler",
            scheduler="simple",
        )
    graph.stage = "decode"
    return {"images": graph.VAEDecode(samples=latent, vae=vae)}
