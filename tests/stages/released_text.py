"""LTX-2's text encoder at its released size beside the transformer, in the counting allocator. Runs inside ComfyUI."""

import functools
from dataclasses import replace
from pathlib import Path

import comfy.ops
import folder_paths
import torch
from comfy.text_encoders import llama, lt
from stock import released

from splitreel.benchmarks.machines import MACHINES
from splitreel.benchmarks.synthetic import write_checkpoint
from splitreel.comfyui.shared import installation
from splitreel.comfyui.shared.ambient import ambient_state
from splitreel.comfyui.worker.text_encoder import TextEncoder
from splitreel.parallel.files import file_ref
from splitreel.parallel.hooks import replaced

CPU = torch.device("cpu")
NO_LORAS = {"patches": {}, "bundles": [], "force_cast": True, "dynamic": None}


@functools.cache
def origin():
    """Sparse files, in bfloat16."""
    gemma = llama.Gemma3_12B({}, torch.bfloat16, "meta", comfy.ops.manual_cast)
    options = {"dtype": torch.bfloat16, "device": "meta", "operations": comfy.ops.manual_cast}
    projection = lt.DualLinearProjection(3840 * 49, 4096, 2048, **options)
    layouts = {"gemma": gemma.state_dict(), "projection": projection.state_dict(prefix="text_embedding_projection.")}
    folder = Path(folder_paths.get_temp_directory())
    paths = [write_checkpoint(folder / f"{name}.safetensors", each, lambda *_: None) for name, each in layouts.items()]
    files = list(map(file_ref, paths))
    return {"comfyui": installation.describe(), "files": files, "clip_type": "LTXV", "options": {}, "dtypes": {}}


def second_prompt(profile):
    """On the first card, after a first prompt's two stages: the bytes that a positive and a negative text push out."""
    rank = released.Rank(MACHINES[profile], 0)
    for size in ("360p", "720p"):
        rank.step(size, compute=False)
    before, allocator = rank.runner.held_bytes, rank.allocator
    encoder = rank.cache._runners["text"] = TextEncoder(rank.ctx, origin())

    def run_with_values(func, args, kwargs, run=allocator._run):
        """What comes back to the host is all ones: a text of 1024 tokens, none of them padding."""
        if func.overloadpacket is torch.ops.aten.to and args[0].is_meta and CPU in (*args[1:], kwargs.get("device")):
            return torch.ones((), dtype=args[0].dtype).expand(args[0].shape)
        return run(func, args, kwargs)

    def encode(weights):
        number, make_room = rank.ctx.number + 1, functools.partial(rank.cache.make_room, but="text")
        rank.ctx = replace(rank.ctx, number=number, make_room=make_room, weights=weights)
        tokens = {"gemma3_12b": [[(5, 1.0)] * 1024]}
        with rank.device(), replaced(allocator, "_run", run_with_values):
            return encoder.encode(
                rank.ctx, tokens, 1024, 2, [], 0, True, ambient_state(torch.device("cpu")), NO_LORAS, "none"
            )[0]

    shapes = [list(encode("auto").shape) for _ in ("positive", "negative")]
    facts = {"shapes": shapes, "note": rank.notes["text encoder"], "pushed_out": before - rank.runner.held_bytes}
    # The least that any pass takes: with nothing kept, and the transformer gone.
    rank.cache.make_room(None)
    allocator.peak = allocator.alive
    encode("stream")
    misfit = max(before + allocator.peak - allocator.capacity, 0)
    return facts | {"transformer": before, "least": allocator.peak, "misfit": misfit, "block": rank.block}
