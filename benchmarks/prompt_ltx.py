"""LTX's whole prompt: the official two-stage image-to-video job, with sound."""

from __future__ import annotations

from pathlib import Path

from . import ltx_files, ltx_small_files, text_files
from .prompt_graph import Graph, Link, output

_BLOCKS = 2
# By scale: the first stage's width and height, and the frames.
_VIDEOS = {1: (640, 352, 121), 4: (320, 192, 113)}
_SMALL_VIDEO = (64, 64, 9)
SIGMAS = ("1, 0.99375, 0.9875, 0.98125, 0.975, 0.909375, 0.725, 0.421875, 0", "0.85, 0.725, 0.4219, 0")
_FEWER_SIGMAS = ("1, 0.975, 0.725, 0", "0.85, 0")  # for CPUs, in nearly the same proportion


def write(models: Path, scale: int) -> None:
    head = max(128 // scale, 8)
    sizes = {"num_layers": _BLOCKS, "connector_num_layers": 1}
    for prefix, size in (("", head), ("audio_", head // 2)):
        sizes |= {f"{prefix}num_attention_heads": 32, f"{prefix}attention_head_dim": size}
        sizes |= {f"{prefix}cross_attention_dim": 32 * size, f"{prefix}connector_attention_head_dim": size}
    ltx_files.write_transformer(
        models / "diffusion_models/ltx.safetensors", "2.5", **sizes, connector_num_attention_heads=32
    )
    encoders = models / "text_encoders"
    paths = encoders / "gemma.safetensors", encoders / "projection.safetensors"
    text_files.write_gemma(*paths, 3840 // scale, 6 * _BLOCKS, (32 * head, 16 * head))
    width = 128 if scale == 1 else 4  # a CPU is slow at convolutions
    config = ltx_files.VAE_CONFIGS["2.3"] | {"encoder_base_channels": width, "decoder_base_channels": width}
    ltx_files.write_video_vae(models / "vae/ltx-video.safetensors", "2.3", config)
    ltx_files.save(models / "vae/ltx-audio.safetensors", ltx_small_files.audio_vae(), ltx_small_files.AUDIO_CONFIG)
    ltx_small_files.write_upscaler(models / "latent_upscale_models/ltx.safetensors", max(512 // scale, 32))


def build(graph: Graph, scale: int) -> dict[str, Link]:
    width, height, frames = _SMALL_VIDEO if graph.is_small else _VIDEOS.get(scale, _SMALL_VIDEO)
    tokens = 1024 // scale
    model, vae, clip = graph.launched(
        model=graph.UNETLoader(unet_name="ltx.safetensors", weight_dtype="default"),
        vae=graph.VAELoader(vae_name="ltx-video.safetensors"),
        clip=graph.BenchLoadClip(clip_name="gemma.safetensors", second_name="projection.safetensors", tokens=tokens),
    )
    audio_vae, image = graph.VAELoader(vae_name="ltx-audio.safetensors"), graph.image()
    upscaler = graph.LatentUpscaleModelLoader(model_name="ltx.safetensors")
    video = graph.EmptyLTXVLatentVideo(width=width, height=height, length=frames, batch_size=1)
    audio = graph.LTXVEmptyLatentAudio(
        frames_number=max(frames // scale, 9), frame_rate=24, batch_size=1, audio_vae=audio_vae
    )
    graph.stage = "text"
    texts = [graph.CLIPTextEncode(clip=clip, text=text) for text in (graph.text(tokens), "blurry")]
    if scale > 1:  # the connectors would pad to 1024 tokens at any scale
        texts = [graph.BenchBareConditioning(conditioning=text) for text in texts]
    positive = graph.LTXVConditioning(positive=texts[0], negative=texts[1], frame_rate=24.0)
    schedules = SIGMAS if scale == 1 else _FEWER_SIGMAS
    for stage, sigmas, strength in zip(("first stage", "second stage"), schedules, (0.7, 1.0), strict=True):
        if stage == "second stage":
            graph.stage = "upscaler"
            video = graph.LTXVLatentUpsampler(samples=video, upscale_model=upscaler, vae=vae)
        graph.stage = "encode"
        video = graph.LTXVImgToVideoInplace(vae=vae, image=image, latent=video, strength=strength, bypass=False)
        graph.stage = stage
        sampled = graph.SamplerCustom(
            model=model,
            positive=positive,
            negative=output(positive, 1),
            latent_image=graph.LTXVConcatAVLatent(video_latent=video, audio_latent=audio),
            sampler=graph.KSamplerSelect(sampler_name="euler_ancestral"),
            sigmas=graph.ManualSigmas(sigmas=sigmas),
            add_noise=True,
            noise_seed=graph.number,
            cfg=1.0,
        )
        video = graph.LTXVSeparateAVLatent(av_latent=sampled)
        audio = output(video, 1)
    graph.stage = "decode"
    images = graph.VAEDecode(samples=video, vae=vae)
    return {"images": images, "audio": graph.LTXVAudioVAEDecode(samples=audio, audio_vae=audio_vae)}
