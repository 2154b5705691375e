"""The parts of the fault tests that run inside ComfyUI, or inside its workers."""

import importlib
import json
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

import torch
from safetensors.torch import save_file

from splitreel.comfyui.shared import installation
from splitreel.parallel.hooks import replaced
from splitreel.workers.caller import executors
from splitreel.workers.caller.config import ParallelConfig
from splitreel.workers.caller.executor import Executor
from splitreel.workers.caller.model_handle import ModelHandle
from splitreel.workers.worker.context import ModelRunner

_updates = ExitStack()
_large = {}


def set_silence(devices, seconds):
    executor = executors.executor_for(ParallelConfig(devices).device_set())
    with executors.turn_of(executor):
        executor.ready_pool().deadlines.silence = seconds


def update_workers(update):
    ModelHandle(ParallelConfig("cpu:2"), "tests.faults.inside:Updater", installation.describe()).call(
        "apply", {"update": update}
    )


class Updater(ModelRunner):
    """Changes ComfyUI's code in a worker, as a release might."""

    def __init__(self, ctx, source):
        installation.enter(ctx, source)

    def apply(self, ctx, update):
        from comfy.ldm.lightricks import av_model, model

        from splitreel.comfyui.worker import adapter

        from ..support.updates import updated

        _updates.close()
        adapter._checked_classes.clear()
        feed, attend = model.FeedForward.forward, model.CrossAttention.forward
        changes = {
            "mixes_tokens": (model.FeedForward, "forward", lambda self, x: feed(self, x + x.roll(1, 1))),
            "new_signature": (av_model.LTXAVModel, "_process_output", lambda self, *, tokens: tokens),
            "ignores_override": (
                model.CrossAttention,
                "forward",
                lambda *args, **kwargs: attend(*args, **kwargs | {"transformer_options": {}}),
            ),
        }
        if update:
            _updates.enter_context(updated(*changes[update]))


def write_large_model(name):
    """As deep as the released model, and a little over 1 GB. Every block gets the same numbers, which is quicker."""
    import folder_paths

    from splitreel.comfyui.families.ltx import tiny as ltx_tiny

    sizes = {"attention_head_dim": 96, "cross_attention_dim": 768, "connector_attention_head_dim": 96}
    weights = {}
    for key, weight in ltx_tiny.transformer("2.5", **sizes, num_layers=1).bfloat16().state_dict().items():
        for block in range(54) if key.startswith("transformer_blocks.") else [0]:
            weights["model.diffusion_model." + key.replace("transformer_blocks.0.", f"transformer_blocks.{block}.")] = (
                weight.clone()
            )
    config = {"transformer": ltx_tiny.CONFIGS["2.5"] | sizes | {"num_layers": 54}}
    save_file(weights, Path(folder_paths.models_dir, name), {"config": json.dumps(config)})


def large_call(name, parallel_config=None):
    """One call of the large model, in bfloat16: the output, and what each worker holds."""
    import comfy.sd
    import folder_paths

    from splitreel.comfyui.caller.model_proxy import launch_model

    calls = importlib.import_module("stock.calls")
    if name not in _large:
        _large[name] = comfy.sd.load_diffusion_model(
            str(Path(folder_paths.models_dir, name)), {"dtype": torch.bfloat16}
        )
    model = launch_model(_large[name], ParallelConfig(**parallel_config))
    network = model.model.diffusion_model
    assert calls.run(model, calls.make_call(network, "prime", batch=1))[0].isfinite().all()
    return model.dispatcher.handle.call("resident_bytes")


def text_encoder_leaves():
    """The room that the workers ask ComfyUI for in a prompt's second call, and the weights that they then lack."""
    from splitreel.comfyui.caller.model_proxy import launch_model
    from splitreel.workers.caller.app_hooks import current_hooks
    from splitreel.workers.caller.config import DeviceSet
    from support.in_server import load_model

    calls, asked = importlib.import_module("stock.calls"), []
    model = launch_model(load_model("2.5"), ParallelConfig("cpu:2", layout="ulysses"))
    network, missing_bytes = calls.loaded(model), Executor.missing_bytes
    executors.release_models()
    with (  # as if both workers were on ComfyUI's GPU
        replaced(DeviceSet, "gpus", [0, 0]),
        replaced(Executor, "missing_bytes", lambda executor, key, gpu: missing_bytes(executor, key, None)),
        replaced(current_hooks(), "make_room", lambda gpu, num_bytes: asked.append(num_bytes)),
    ):
        network.preprocess_text_embeds(torch.randn(1, 9, 192), unprocessed=True)
        for _ in range(2):
            calls.run(model, calls.make_call(network, "plain"))
    return asked, sum(weight.nbytes for weight in network.transformer_blocks.parameters())


def forget_large():
    _large.clear()


def make_room_while_sampling():
    """What stays loaded in ComfyUI's process when the workers ask for all of a device."""
    import comfy.model_management as mm

    from splitreel.comfyui.caller import model_management
    from splitreel.comfyui.caller.model_proxy import launch_model
    from support.in_server import load_model

    models = {"earlier": load_model("video"), "helper": load_model("2.0")}
    models["proxy"] = launch_model(load_model("2.5"), ParallelConfig("cpu:2"))
    models["proxy"].add_object_patch("manual_cast_dtype", torch.bfloat16)
    mm.load_models_gpu([models["earlier"]])
    mm.load_models_gpu([models["proxy"], models["helper"]])
    model_management.unload_idle_models(torch.device("cpu"), None)
    staying = [name for name, model in models.items() if any(model is each for each in mm.loaded_models())]
    return staying, str(models["proxy"].model.manual_cast_dtype)


def summary_with_hidden_gpus():
    """The launcher's line after a run, on a Windows machine of which ComfyUI shows one card of two."""
    from splitreel.comfyui.caller import summary
    from splitreel.parallel import nvml
    from splitreel.workers.caller import devices

    with (
        replaced(devices, "sys", SimpleNamespace(platform="win32")),
        replaced(torch.cuda, "device_count", lambda: 1),
        replaced(nvml, "num_gpus", lambda: 2),
    ):
        prompt = {"1": {"class_type": "SplitreelLauncher", "inputs": {"devices": "auto"}}}
        return summary.reports_on(prompt, {}, "done")["1"]["notices"][0]
