"""What other packs do to a MODEL or a VAE, each in its smallest form that changes the video. Runs inside ComfyUI."""

import functools
import itertools
from contextlib import ExitStack

import comfy.hooks
import comfy.ldm.lightricks.model
import comfy.sd
import comfy.utils
import folder_paths
import torch
from comfy.patcher_extension import PatcherInjection, WrappersMP

from splitreel.parallel.hooks import replaced
from support.ltx_files import file_name

_undo = ExitStack()
CHANGES = {}
_FEED_FORWARD = "diffusion_model.transformer_blocks.0.ff.forward"


def change(a, how, nonce):
    """`nonce` keeps ComfyUI from answering with a change that has since been undone."""
    model = a.clone()
    CHANGES[how](model, model.get_model_object("diffusion_model"))
    return model


def undo():
    _undo.close()


def _register(function):
    CHANGES[function.__name__] = function


def _after(model, edit):
    forward = model.get_model_object(_FEED_FORWARD)
    model.add_object_patch(_FEED_FORWARD, lambda x: edit(forward(x)))


@_register
def by_position(model, network):
    _after(model, lambda x: x * torch.linspace(0, 2, x.shape[1]).view(1, -1, 1))


@_register
def by_batch(model, network):
    _after(model, lambda x: x - x.mean(0))


@_register
def by_earlier_calls(model, network):
    calls = itertools.count(1)
    _after(model, lambda x: x / next(calls))


@_register
def by_global_generator(model, network):
    _after(model, lambda x: x + torch.randn_like(x))


@_register
def on_late_steps(model, network):
    """Patches the network only while a call runs, so that no earlier look could find it."""

    def wrapper(executor, x, timestep, *args, **kwargs):
        is_late = float(timestep[1].max()) < 0.9
        layer = executor.class_obj.transformer_blocks[0].ff
        with replaced(layer, "forward", torch.zeros_like) if is_late else ExitStack():
            return executor(x, timestep, *args, **kwargs)

    model.add_wrapper_with_key(WrappersMP.DIFFUSION_MODEL, "late", wrapper)


@_register
def wrapped_forward(model, network):
    layer = network.transformer_blocks[1].ff
    forward = layer.forward
    _undo.enter_context(replaced(layer, "forward", functools.wraps(forward)(lambda x: -forward(x))))


@_register
def outer_forward(model, network):
    forward = network.forward
    _undo.callback(setattr, network, "forward", forward)
    network.forward = lambda *args, **kwargs: [0.5 * part for part in forward(*args, **kwargs)]


@_register
def instance_method(model, network):
    prepare = network._prepare_timestep
    _undo.callback(delattr, network, "_prepare_timestep")
    network._prepare_timestep = lambda timestep, *args, **kwargs: prepare(timestep * 0.5, *args, **kwargs)


@_register
def class_method(model, network):
    process = type(network)._process_input

    @functools.wraps(process)
    def halved(self, x, *args, **kwargs):
        return process(self, [0.5 * part for part in x], *args, **kwargs)

    _undo.callback(setattr, type(network), "_process_input", process)
    type(network)._process_input = halved


@_register
def module_function(model, network):
    embed = comfy.ldm.lightricks.model.get_timestep_embedding
    halved = functools.wraps(embed)(lambda *args, **kwargs: 0.5 * embed(*args, **kwargs))
    _undo.enter_context(replaced(comfy.ldm.lightricks.model, "get_timestep_embedding", halved))


@_register
def hook(model, network):
    layer = dict(network.named_modules())["proj_out"]
    _undo.enter_context(layer.register_forward_hook(lambda _layer, _inputs, output: 0.5 * output))


@_register
def edited_weight(model, network):
    weight = network.proj_out.weight
    _undo.callback(weight.neg_)
    weight.neg_()


@_register
def block_patch(model, network):
    model.set_model_patch_replace(lambda inputs, _: inputs, "dit", "double_block", 0)


@_register
def attention_override(model, network):
    options = model.model_options["transformer_options"]
    options["optimized_attention_override"] = lambda attend, *args, **kwargs: 0.5 * attend(*args, **kwargs)


@_register
def injection(model, network):
    layer, active = network.transformer_blocks[0].ff, ExitStack()
    injection = PatcherInjection(
        inject=lambda _: active.enter_context(replaced(layer, "forward", torch.zeros_like)),
        eject=lambda _: active.close(),
    )
    model.set_injections("theirs", [injection])


@_register
def merge(model, network):
    model.add_patches(model.get_key_patches("diffusion_model.proj_out."), 0.25, 0.5)


def with_lora_hook(a):
    """Conditioning `a` with the tiny LoRA as a hook."""
    lora = comfy.utils.load_torch_file(folder_paths.get_full_path("loras", file_name("lora")))
    return comfy.hooks.set_hooks_for_conditioning(a, comfy.hooks.create_hook_lora(lora, 0.8, 0.0))


def change_vae(a, how, nonce):
    decoder = a.first_stage_model.decoder
    if how == "hook":
        _undo.enter_context(decoder.conv_in.register_forward_hook(lambda _layer, _inputs, output: 0.5 * output))
    elif how == "edited_weight":
        weight = decoder.conv_in.conv.weight
        _undo.callback(weight.neg_)
        weight.neg_()
    elif how == "own_decode":
        decode = a.decode
        _undo.enter_context(replaced(a, "decode", lambda samples: 1 - decode(samples)))
    elif how == "other_dtype":
        _undo.callback(a.first_stage_model.to, a.vae_dtype)
        _undo.enter_context(replaced(a, "vae_dtype", torch.float64))
        a.first_stage_model.to(torch.float64)
    return a


def load_own_way(model_name, vae_name, twist):
    """With the twist "setting" or "weight", what is loaded is not quite what the file holds."""
    path = folder_paths.get_full_path("diffusion_models", model_name)
    weights, metadata = comfy.utils.load_torch_file(path, return_metadata=True)
    model = comfy.sd.load_diffusion_model_state_dict(weights, metadata=metadata)
    weights, metadata = comfy.utils.load_torch_file(folder_paths.get_full_path("vae", vae_name), return_metadata=True)
    vae = comfy.sd.VAE(sd=weights, metadata=metadata)
    if twist == "setting":
        model.model.diffusion_model.timestep_scale_multiplier = 500.0
    elif twist == "weight":
        next(vae.first_stage_model.decoder.parameters()).neg_()
    return model, vae
