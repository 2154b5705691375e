"""Calls whose blocks are replayed, on CPU workers that are told that their host sets the pace. Runs inside ComfyUI."""

from contextlib import contextmanager

import torch
from stock import h3_calls, wan_calls
from stock.calls import make_call, run, with_lora

from splitreel.comfyui.caller.model_proxy import launch_model
from splitreel.parallel.packet import map_leaves
from splitreel.workers.caller.config import ParallelConfig
from splitreel.workers.caller.model_handle import ModelHandle
from support import rigs
from support.in_server import difference, load_model

SIGMAS = torch.linspace(1, 0, 21)


@contextmanager
def slow_host(config, fault=None):
    rigs.install(config, strict=True)
    handle = ModelHandle(config, "tests.stock.slow_host:SlowHost", None)
    if fault:  # a model's first call tells the workers where ComfyUI is
        warm = launch_model(load_model("2.5"), config)
        run(warm, make_call(warm.model.diffusion_model, "plain"))
        rigs.install(config, strict=True)
    handle.call("install", {"is_on": True, "fault": fault})
    try:
        yield handle
    finally:
        handle.call("install", {"is_on": False, "fault": None})
        rigs.install(config)


def at_step(call, step):
    """The call with other latents, timesteps, text and strength of guides."""
    changed = {name: map_leaves(call[name], lambda t: t * (1 - step / 20)) for name in ("x", "timestep", "context")}
    if guides := call.get("guide_attention_entries"):
        changed["guide_attention_entries"] = [each | {"strength": 0.7 - step / 20} for each in guides]
    options = {"sigmas": SIGMAS[step : step + 1], "sample_sigmas": SIGMAS, "cond_or_uncond": [step % 2]}
    return call | changed | {"transformer_options": call["transformer_options"] | options}


def _model_and_calls(name, kinds):
    if name in wan_calls.MODELS:
        return wan_calls.load(name), [wan_calls.make_call(name)]
    if name in h3_calls.MODELS:
        return h3_calls.load(name), list(map(h3_calls.make_call, kinds))
    stock = load_model(name)
    return stock, [make_call(stock.model.diffusion_model, kind) for kind in kinds]


def steps(name, parallel_config, kinds=(), fault=None, count=4):
    """Each step makes one call of each kind. The blocks that were replayed are counted by step and rank."""
    config, (stock, calls) = ParallelConfig(**parallel_config), _model_and_calls(name, kinds)
    with slow_host(config, fault) as host:
        launched, errors, replayed = launch_model(stock, config), [], []
        for step in range(count):
            errors += [difference(*(run(m, at_step(call, step)) for m in (launched, stock))) for call in calls]
            replayed.append(host.call("count"))
        note = launched.dispatcher.handle.executor.notes.pop("graphs", None)
        return {"errors": errors, "replayed": replayed, "faults": host.call("faults"), "note": note}


def with_moving_weights(parallel_config):
    """Four steps each: plain, with a LoRA, and after other work has asked for memory."""
    config, stock = ParallelConfig(**parallel_config), load_model("2.5")
    call, errors, replayed = make_call(stock.model.diffusion_model, "plain"), [], []
    with slow_host(config) as host:
        models = [launch_model(stock, config), stock]
        for phase in range(3):
            models = [with_lora(model) for model in models] if phase == 1 else models
            freed = host.call("free") if phase == 2 else None
            for step in range(4):
                errors.append(difference(*(run(model, at_step(call, step)) for model in models)))
                replayed.append(host.call("count")[0])
    return {"errors": errors, "replayed": replayed, "freed": freed}
