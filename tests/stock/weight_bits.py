"""Digests of the weights with which ComfyUI and the workers compute. Runs inside ComfyUI, and on its workers."""

import hashlib

import comfy.model_management as mm
import comfy.ops
import torch

from splitreel.parallel.group import as_bytes
from splitreel.parallel.weights.inventory import take_apart
from splitreel.workers.caller.model_handle import ModelHandle
from splitreel.workers.worker.context import ModelRunner


def digest(weight):
    pieces = take_apart(weight)[0]
    data = b"".join(as_bytes(piece.cpu().contiguous()).numpy().tobytes() for piece in pieces)
    return f"{pieces[0].dtype} {hashlib.sha256(data).hexdigest()[:16]}"


class WeightReader(ModelRunner):
    def digests(self, ctx, key, only_edited):
        from ..support.rigs import _worker_of  # as a worker names that package

        runner = _worker_of(ctx)._models._runners[key]
        weights = [weight for weight in runner.weights._weights if weight.edit or not only_edited]
        return {w.name: digest(runner.weights._load(w) if w.kept is None else w.kept) for w in weights}


def held_by_workers(launched, only_edited=False):
    """By rank, then by the network's names, after a call with the patches of `launched`."""
    handle = launched.dispatcher.handle
    reader = ModelHandle(handle.parallel_config, "tests.stock.weight_bits:WeightReader", None)
    return reader.call("digests", {"key": handle._key, "only_edited": only_edited})


def held_by_stock(patcher, names):
    mm.load_models_gpu([patcher])
    return {name: digest(_as_computed_with(patcher, f"diffusion_model.{name}")) for name in names}


@torch.inference_mode()
def _as_computed_with(patcher, key):
    path, _, name = key.rpartition(".")
    layer = patcher.model.get_submodule(path)
    if hasattr(layer, "_v"):  # paged by dynamic VRAM, which patches a layer as it arrives
        dtype = patcher.model.get_dtype_inference()
        how = {"dtype": dtype, "device": patcher.load_device, "bias_dtype": dtype, "compute_dtype": dtype}
        with comfy.ops.CastBiasWeightContext(layer, **how, offloadable=True, want_requant=True) as (weight, bias):
            return (weight if name == "weight" else bias).clone()
    if getattr(layer, f"{name}_function", None):  # offloaded by the classic patcher
        return patcher.patch_weight_to_device(key, patcher.load_device, return_weight=True)
    return getattr(layer, name)


def compare(a, b):
    """A graph's stock model `a` and launched model `b`: how many weights are patched, and those that differ."""
    assert hasattr(b, "dispatcher") and not hasattr(a, "dispatcher")
    by_rank = held_by_workers(b, only_edited=True)
    expected = held_by_stock(a, by_rank[0])
    differing = sorted({name for held in by_rank for name in held if held[name] != expected[name]})
    kinds = sorted({each.split()[0] for each in expected.values()})
    return {"patched": len(expected), "differing": differing, "dtypes": kinds, "is_dynamic": a.is_dynamic()}
