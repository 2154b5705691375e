"""The copy of a launched model that ComfyUI's own loader made.

Under --highvram or --gpu-only that copy lies on a GPU, beside the worker's. While the model is used through a
launcher, its weights give way to views of the file. They come back before ComfyUI runs the model itself.
"""

from __future__ import annotations

import weakref

import comfy.model_management as mm
import torch
from comfy.cli_args import args
from comfy.model_patcher import ModelPatcher
from torch import nn

from ...parallel.files import Stamps, first_changed, require_unchanged, stamps_in
from ...parallel.group import as_bytes
from ...parallel.weights.inventory import take_apart
from ..shared.loaders import LoaderCall, mapping_model

# By network, then by weight name: the device and the dtype that each released weight had.
_released: weakref.WeakKeyDictionary[nn.Module, dict[str, tuple[torch.device, torch.dtype]]]
_released = weakref.WeakKeyDictionary()
_files: weakref.WeakKeyDictionary[nn.Module, Stamps] = weakref.WeakKeyDictionary()  # of which those are now views


def release_for(patchers: list[ModelPatcher]) -> None:
    """Before ComfyUI loads these: release the weights that workers will run."""
    for dispatcher in filter(None, (getattr(patcher.model, "splitreel_dispatcher", None) for patcher in patchers)):
        if dispatcher.source.call and all(dispatcher.stock.model is not other.model for other in patchers):
            _release(dispatcher.stock, dispatcher.source.call, stamps_in(dispatcher.source.origin))


def restore_for(patchers: list[ModelPatcher]) -> None:
    """Before ComfyUI loads these: bring back the weights that it will run."""
    for patcher in patchers if _released else ():
        if not hasattr(patcher.model, "splitreel_dispatcher"):
            _restore(patcher)


def _release(patcher: ModelPatcher, call: LoaderCall, files: Stamps) -> None:
    """Free the device memory of `patcher`'s network. A weight that no longer equals the file's stays where it is."""
    network = patcher.model.diffusion_model
    if not (args.highvram or args.gpu_only) or network in _released or first_changed(files):
        return
    _files[network] = files
    mm.unload_model_and_clones(patcher)  # takes LoRAs off
    loader, arguments, *index = call
    with mapping_model():
        loaded = loader(*arguments, disable_dynamic=True)
    mapped = dict((loaded[index[0]] if index else loaded).model.diffusion_model.named_parameters())
    released = _released[network] = {}
    for name in mapped.keys() & dict(network.named_parameters()).keys():
        weight = network.get_parameter(name)
        if _same(_copy_as(mapped[name], weight.device, weight.dtype), weight):
            released[name] = (weight.device, weight.dtype)
            _put(network, name, mapped[name])
    mm.soft_empty_cache()


def _restore(patcher: ModelPatcher) -> None:
    """Undo `_release`, if it was done to this patcher's network."""
    network = getattr(patcher.model, "diffusion_model", None)
    if not isinstance(network, nn.Module) or network not in _released:
        return
    require_unchanged(_files[network])
    released = _released[network]
    for device in {device for device, _ in released.values()}:
        mm.free_memory(patcher.model_size(), device)
    for name, (device, dtype) in list(released.items()):
        _put(network, name, nn.Parameter(_copy_as(network.get_parameter(name), device, dtype), requires_grad=False))
        del released[name]
    del _released[network]


def _copy_as(stored: torch.Tensor, device: torch.device, dtype: torch.dtype) -> torch.Tensor:
    pieces, rebuild = take_apart(stored)
    copy = rebuild(piece.to(device, copy=True) for piece in pieces)
    return copy if copy.dtype == dtype else copy.to(dtype)


def _same(first: torch.Tensor, second: torch.Tensor) -> bool:
    ours, theirs = ([as_bytes(piece.contiguous()) for piece in take_apart(weight)[0]] for weight in (first, second))
    return len(ours) == len(theirs) and all(map(torch.equal, ours, theirs))


def _put(network: nn.Module, name: str, weight: nn.Parameter) -> None:
    owner, _, key = name.rpartition(".")
    network.get_submodule(owner)._parameters[key] = weight
