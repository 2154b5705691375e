"""The long sampling job and the decode job with each of the real packs' nodes, with and without the launcher.

    .venv/bin/python tests/bench_packs.py [--repeats N] [--only TEXT]

The method is that of `splitreel bench`, but whole prompts are timed, in a server that has the packs.
"""

import argparse
import itertools
import sys
import tempfile
from functools import partial
from pathlib import Path

from splitreel.benchmarks.harness import Contender, Settings, race
from splitreel.benchmarks.launch import KEEP_FREED_MEMORY
from support import packs
from support.graphs import Graph, error
from support.wan_graphs import wan_file

LOADERS = [packs.kj_loaders, packs.kj_checkpoint, packs.low_vram_checkpoint, packs.gguf]
PATCHES = [packs.nag, packs.chunked, packs.tuned, packs.sage, packs.sage_forward, packs.director, packs.skip_layers]
PATCHES += [packs.stg, packs.stg_advanced, packs.multimodal]
SETTINGS = {"OMP_NUM_THREADS": "1", "SPLITREEL_THREADS": "1"} | KEEP_FREED_MEMORY


def no_other_pack(graph):
    pass


def sampling(step, launcher, seed):
    family = "2.3" if "checkpoint" in step.__name__ else "2.5"
    graph = packs.graph_with(family, launcher, [step], size=(1024, 768, 121))
    return graph, graph.sample(graph.empty(), seed=seed, cfg=1.0)[0]


def decoding(step, launcher, seed):
    graph = packs.graph_with("2.5", launcher, dict.fromkeys([packs.kj_vae, step]))
    return graph, graph.decode(graph.make("decode.stock_vaes:latent_output", shape=[1, 4, 16, 24], seed=seed))


def ltx(step, launcher, seed):
    """CacheDiT starts afresh only when a setting has changed."""
    graph = packs.graph_with("2.5", launcher, after=[partial(step, summary=bool(launcher))], size=(768, 512, 121))
    return graph, graph.sample(graph.empty(), seed=seed, steps=5, cfg=1.0)[0]


def wan(step, launcher, seed):
    graph = Graph()
    graph.model = graph.UNETLoader(unet_name=wan_file("t2v"), weight_dtype="default")
    graph.model = graph.SplitreelLauncher(model=graph.model, **launcher) if launcher else graph.model
    texts = dict.fromkeys(["positive", "negative"], graph.TestText(family="wan", seed=0))
    latent = graph.EmptyHunyuanLatentVideo(width=512, height=320, length=49, batch_size=1)
    settings = {"seed": seed, "steps": 4, "cfg": 1.0, "sampler_name": "euler", "scheduler": "simple", "denoise": 1}
    return graph, graph.KSampler(model=step(graph, bool(launcher)), latent_image=latent, **texts, **settings)


def contender(server, name, job, step, launcher):
    seeds = itertools.count()

    def run():
        graph, result = job(step, launcher, next(seeds))
        graph.keep(result, name)
        server.wait(prompt_id := server.queue(graph.prompt))
        assert not server.notices(prompt_id), server.notices(prompt_id)

    return Contender(name, run, processes=2 if launcher else 1)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--only", default="")
    settings = Settings("cpu:2", **vars(parser.parse_args()))
    if packs.MISSING:
        sys.exit(packs.MISSING)
    jobs = [(sampling, step) for step in (no_other_pack, *LOADERS, *PATCHES)]
    jobs += [(decoding, step) for step in (packs.kj_vae, packs.triton_vae)]
    jobs += [(job, packs.cache_dit) for job in (ltx, wan)]
    with (
        tempfile.TemporaryDirectory() as base,
        packs.server_with_packs(Path(base), ["--cache-lru", "40"], SETTINGS) as server,
    ):
        server.call("stock.wan_calls:write_files")
        for job, step in jobs:
            if not settings.wants(name := f"{job.__name__}, {step.__name__}"):
                continue
            launchers = {"stock": None, "launched": {"devices": settings.devices}}
            stock, ours = race(
                settings, name, *(contender(server, n, job, step, each) for n, each in launchers.items())
            )
            speed = f"{ours.speedup:.2f}x ({ours.spread[0]:.2f}-{ours.spread[1]:.2f})"
            print(
                f"{name:32} {stock.seconds:5.1f} s {speed}, error {error(server, 'launched', 'stock'):.0e}", flush=True
            )


if __name__ == "__main__":
    main()
