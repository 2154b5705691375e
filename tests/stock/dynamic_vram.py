"""ComfyUI's dynamic patcher, its default on NVIDIA cards, on a CPU. Runs inside ComfyUI.

Its own `load` prepares the layers, and its own `resolve_cast_module_with_vbar` patches them. Only the paging of
comfy-aimdo, which needs a GPU, is left out: each layer gets plain memory, and stays resident in it.
"""

import collections
from contextlib import contextmanager
from types import SimpleNamespace

import comfy.memory_management as layouts
import comfy.model_management as mm
import comfy.model_patcher
import comfy.ops
import comfy.sd
import comfy_aimdo.host_buffer
import torch
from stock import calls, weight_patches
from stock.weight_bits import held_by_stock, held_by_workers

from splitreel.comfyui.caller.fallback import Fallback
from splitreel.comfyui.caller.model_proxy import launch_model
from splitreel.parallel.hooks import replaced
from splitreel.workers.caller.config import ParallelConfig
from support.in_server import difference, load_model

Backup = collections.namedtuple("Backup", ["weight", "inplace_update"])


class DynamicOnCpu(comfy.model_patcher.ModelPatcherDynamic):
    def __new__(cls, model, *args, **kwargs):
        is_diffusion_model = hasattr(model, "diffusion_model")
        return object.__new__(cls) if is_diffusion_model else comfy.model_patcher.ModelPatcher(model, *args, **kwargs)

    def register_load_device(self, device):
        with _without_pinned_memory():
            super().register_load_device(device)

    def partially_unload(self, device_to, memory_to_free=0, force_patch_weights=False):
        return self.restore_loaded_backups()

    def load(self, device_to=None, *args, **kwargs):
        with _without_pinned_memory():
            super().load(device_to, *args, **kwargs)
        for path, layer in self.model.named_modules():
            if hasattr(layer, "weight_lowvram_function"):
                self._make_resident(path, layer)

    def _make_resident(self, path, layer):
        stored = [layer.weight, layer.bias]
        geometry = layouts.tensors_to_geometries(stored)
        sizes = map(layouts.vram_aligned_size, (stored, geometry))
        arrived, resident = (torch.zeros(size, dtype=torch.uint8) for size in sizes)
        mm.cast_to_gathered(stored, arrived)
        needs_cast = any(a is not None and a.dtype != b.dtype for a, b in zip(stored, geometry, strict=True))
        layer._prefetch = {"signature": path, "resident": False, "needs_cast": needs_cast, "cast_geometry": geometry}
        layer._prefetch |= {"xfer_dest": arrived, "cast_dest": resident}
        dtype = self.model.get_dtype_inference()
        comfy.ops.resolve_cast_module_with_vbar(layer, dtype, self.load_device, dtype, dtype, False)
        del layer._prefetch
        for name in ("weight", "bias"):
            if (weight := vars(layer).pop(f"_v_{name}")) is not None:
                self.backup[f"{path}.{name}"] = Backup(getattr(layer, name), False)
                setattr(layer, name, torch.nn.Parameter(weight, requires_grad=False))


def _without_pinned_memory():
    return replaced(comfy_aimdo.host_buffer, "HostBuffer", lambda *_: SimpleNamespace(size=0))


@contextmanager
def as_default():
    with replaced(comfy.model_patcher, "CoreModelPatcher", DynamicOnCpu):
        yield


def load(name, dtype=None):
    with as_default():
        model = load_model(name, dtype and getattr(torch, dtype))
    assert model.is_dynamic()
    return model


def compare(name, dtype, kinds, weights="auto"):
    """For each kind of patch: the weights whose bits differ from stock's, and the error of a call."""
    stock, parallel_config = load(name, dtype), ParallelConfig("cpu:2", weights, "single")
    launched, network = launch_model(stock, parallel_config), stock.model.diffusion_model
    plain = load_model(name.partition("-")[0]).model.diffusion_model
    call, files, report = calls.make_call(network, "plain"), dict(weight_patches.files_for(plain)), {}
    for kind in kinds:
        ours, theirs = (
            comfy.sd.load_lora_for_models(m, None, files.get(kind, {}), 0.8, 0)[0] for m in (launched, stock)
        )
        result = calls.run(ours, call)
        held = held_by_workers(ours)[0]
        error = difference(result, calls.run(theirs, call))["relative"]
        expected = held_by_stock(theirs, held)
        mm.unload_model_and_clones(stock)  # on a GPU, its resident weights are not in its modules
        report[kind] = {"error": error, "differing": [key for key in held if held[key] != expected[key]]}
    return report


def prefetches_when_unsplit():
    """What the network is told of prefetching: by stock ComfyUI, and by a launched model that has to run here."""
    stock, told = load("video"), []
    network = stock.model.diffusion_model
    hook = network.transformer_blocks[0].register_forward_pre_hook(
        lambda _, args, kwargs: told.append(kwargs["transformer_options"]["prefetch_dynamic_vbars"]), with_kwargs=True
    )
    with hook:
        for model in (stock, launch_model(stock, ParallelConfig("cpu:2"), Fallback("unsplit"))):
            call = calls.make_call(network, "plain")
            mm.load_models_gpu([model])
            model.pre_run()
            options = {"transformer_options": call["transformer_options"], "c_crossattn": call["context"]}
            model.model.apply_model(call["x"], call["timestep"], **options, attention_mask=None, frame_rate=24.0)
            model.cleanup()
    mm.unload_model_and_clones(stock)
    return told
