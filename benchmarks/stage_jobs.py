"""The jobs of `stages`. Each writes its files, once, and gives the function that builds a round's graph."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, partial

from . import ltx_files, prompt_h3, prompt_ltx, scale
from .decode import on_gpu
from .harness import Settings
from .prompt_client import Build
from .prompt_graph import Graph, Link, output
from .vae_files import write_vae

Size = tuple[int, int, int]  # of a latent: frames, height, width


def _random(graph: Graph, *shape: int, seed: int = 0) -> Link:
    return graph.BenchRandom(shape=" ".join(map(str, shape)), seed=seed)


def _sample(graph: Graph, file: str, text: Link, latent: Link, sigmas: str) -> dict[str, Link]:
    (model,) = graph.launched(model=graph.UNETLoader(unet_name=file, weight_dtype="default"))
    sampled = graph.SamplerCustom(
        model=model,
        positive=text,
        negative=text,
        latent_image=latent,
        sampler=graph.KSamplerSelect(sampler_name="euler"),
        sigmas=graph.ManualSigmas(sigmas="1, 0" if graph.is_small else sigmas),
        add_noise=True,
        noise_seed=graph.number,
        cfg=1.0,
    )
    return {"latent": sampled}


@cache
def _write_ltx(settings: Settings) -> int:
    """Returns the width of its text."""
    path = settings.folder / "models/diffusion_models/ltx.safetensors"
    return ltx_files.write_transformer(path, "2.5", **scale.model_sizes(settings))


def _ltx_stage(stage: int, settings: Settings) -> Build:
    job, text_width = scale.job_for(settings), _write_ltx(settings)
    width, height, frames = job.sizes[stage]

    def build(graph: Graph) -> dict[str, Link]:
        video = graph.EmptyLTXVLatentVideo(width=width, height=height, length=frames, batch_size=1)
        latent = graph.LTXVConcatAVLatent(video_latent=video, audio_latent=_random(graph, 1, 8, job.audio_tokens, 16))
        text = output(_random(graph, 1, job.text_tokens, text_width), 1)
        text = graph.LTXVConditioning(positive=text, negative=text, frame_rate=24.0)
        return _sample(graph, "ltx.safetensors", text, latent, prompt_ltx.SIGMAS[stage])

    return build


def _h3_sampling(settings: Settings) -> Build:
    divisor = settings.divisor
    text_width = prompt_h3.write_transformer(settings.folder / "models", divisor)
    width, height, frames = prompt_h3.video_size(divisor)

    def build(graph: Graph) -> dict[str, Link]:
        latent = graph.EmptyMiniMaxH3LatentAV(width=width, height=height, length=frames)
        text = output(_random(graph, 1, 512 // divisor, text_width), 1)
        return _sample(graph, "h3.safetensors", text, latent, "1, 0.5, 0")

    return build


def _decode(family: str, on_cpus: Size, on_gpus: Size, settings: Settings, is_tiled: bool = False) -> Build:
    file, channels = write_vae(family, settings).name, {"LTX": 128, "Wan": 16, "H3": 24}[family]
    size = settings.pick(on_gpus, on_cpus, (2, 5, 6))

    def build(graph: Graph) -> dict[str, Link]:
        sized = partial(graph.BenchLoadSizedVAE, devices=graph.devices or "")
        (vae,) = graph.launched(vae=(sized if family == "H3" else graph.VAELoader)(vae_name=file))
        latent = _random(graph, 1, channels, *size, seed=graph.number)
        if not is_tiled:
            return {"images": graph.VAEDecode(samples=latent, vae=vae)}
        tiles = {"tile_size": 512, "overlap": 64} if on_gpu(settings) else {"tile_size": 128, "overlap": 32}
        return {"images": graph.VAEDecodeTiled(samples=latent, vae=vae, temporal_size=64, temporal_overlap=8, **tiles)}

    return build


JOBS: dict[str, Callable[[Settings], Build]] = {
    "LTX first stage": partial(_ltx_stage, 0),
    "LTX second stage": partial(_ltx_stage, 1),
    "H3 sampling": _h3_sampling,
    "LTX small seamless decode": partial(_decode, "LTX", (4, 5, 11), (4, 11, 20)),
    "LTX seamless decode": partial(_decode, "LTX", (4, 11, 20), (16, 22, 40)),
    "LTX tiled decode": partial(_decode, "LTX", (2, 7, 10), (16, 34, 60), is_tiled=True),
    "Wan seamless decode": partial(_decode, "Wan", (3, 30, 52), (21, 60, 104)),
    "H3 decode": partial(_decode, "H3", (12, 16, 28), (37, 30, 54)),
}
