"""What other packs do to a MODEL or a VAE, each in its smallest form that changes the video. Runs inside ComfyUI."""

import collections
import functools
import logging
import os
import random
from contextlib import ExitStack
from types import SimpleNamespace
from unittest import mock

import comfy.hooks
import comfy.ldm.common_dit
import comfy.ldm.lightricks.model
import comfy.lora
import comfy.model_management
import comfy.model_sampling
import comfy.sd
import comfy.utils
import folder_paths
import nodes
import torch
from comfy.ldm.modules import attention
from comfy.patcher_extension import CallbacksMP, PatcherInjection, WrappersMP
from comfy_api.torch_helpers import set_torch_compile_wrapper

from splitreel.comfyui.caller import sameness
from splitreel.comfyui.shared.known_patches import KNOWN_PATCHES, Known
from splitreel.parallel.hooks import replaced
from support.ltx_files import file_name

_undo = ExitStack()
_digests = []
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
    return function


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
    """Its state is in a variable that a wrapper reads and resets, in a tensor, on a layer, and in a new cache."""
    calls, total, cache, layer = 0, torch.zeros(()), {}, network.transformer_blocks[0].ff
    _undo.callback(vars(layer).pop, "their_count", None)

    def edit(x):
        nonlocal calls
        calls += 2
        layer.their_count = getattr(layer, "their_count", 0) + 1
        total.add_(0.5)
        return x / calls + total / layer.their_count**2 + cache.setdefault(("first", x.device), [x.mean(1, True)])[0]

    def wrapper(executor, *args, **kwargs):
        nonlocal calls
        output = executor(*args, **kwargs)
        calls -= 1
        return output * (1 + 0.1 * calls)

    _after(model, edit)
    model.add_wrapper_with_key(WrappersMP.APPLY_MODEL, "reads the state", wrapper)


@_register
def by_hidden_state(model, network):
    history = collections.deque([1])

    def edit(x):
        history.append(len(history) + 1)
        return x / history[-1]

    _after(model, edit)


@_register
def by_rank(model, network):
    """Rank 1 calls the layer once more than the others."""
    forward = model.get_model_object(_FEED_FORWARD)

    def uneven(x):
        if any("rank 1" in getattr(handler.formatter, "_fmt", "") for handler in logging.getLogger().handlers):
            forward(x)
        return -forward(x)

    model.add_object_patch(_FEED_FORWARD, uneven)


@_register
def holding_the_patcher(model, network):
    _after(model, lambda x: x * -len(model.object_patches))


class _Reversing(torch.nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x, **kwargs):
        return self.inner(x, **kwargs).flip(1)


@_register
def wrapping_module(model, network, layer="attn2.q_norm"):
    key = f"diffusion_model.transformer_blocks.1.{layer}"
    model.add_object_patch(key, _Reversing(model.get_model_object(key)))


@_register
def hiding_a_lora(model, network):
    wrapping_module(model, network, "attn1")


@_register
def around_block(model, network):
    """Runs a block twice, and counts on its working in place."""

    def twice(inputs, extras):
        video, audio = inputs["img"]
        extras["original_block"](inputs)
        return extras["original_block"](inputs | {"img": (video.roll(1, 1), audio)})

    model.set_model_patch_replace(twice, "dit", "double_block", 0)


@_register
def swapping_attention(model, network):
    """The stock block that it calls must not split again, because this code is in its way."""

    def swapped(inputs, extras):
        attend = attention.optimized_attention
        attention.optimized_attention = lambda *args, **kwargs: attend(*args, **kwargs).flip(1)
        try:
            return extras["original_block"](inputs)
        finally:
            attention.optimized_attention = attend

    model.set_model_patch_replace(swapped, "dit", "double_block", 1)


def _declare(name, limits, **more):
    _undo.enter_context(mock.patch.dict(KNOWN_PATCHES, {f"stand_ins.{name}": Known(limits, **more)}))


def _on_each(model, network, layer, wrapper):
    for index in range(len(network.transformer_blocks)):
        key = f"diffusion_model.transformer_blocks.{index}.{layer}forward"
        model.add_object_patch(key, functools.partial(wrapper, model.get_model_object(key)))


@_register
def known_by_batch(model, network):
    def centred(forward, x):
        return forward(x) - forward(x).mean(0)

    _declare("known_by_batch.centred", {"whole_batch": True})
    _on_each(model, network, "ff.", centred)


@_register
def known_mask(model, network):
    def make_mask(queries, keys):
        return -3 * (torch.arange(queries)[:, None] / queries - torch.arange(keys) / keys).abs() * keys

    def masked(forward, x, context, mask, transformer_options):
        mask = transformer_options["their_mask"](x.shape[1], context.shape[1])
        return forward(x, context=context, mask=mask, transformer_options=transformer_options)

    _declare("known_mask.masked", {"mask_option": "their_mask"})
    model.model_options["transformer_options"]["their_mask"] = make_mask
    _on_each(model, network, "attn2.", masked)


@_register
def known_fused_path(model, network):
    self = SimpleNamespace(fused=True)

    def negated(forward, x, **kwargs):
        layer = network.transformer_blocks[0].attn1
        return -(type(layer).forward(layer, x, **kwargs) if self.fused else forward(x, **kwargs))

    _declare("known_fused_path.negated", {"fused_flag": "fused"})
    key = "diffusion_model.transformer_blocks.0.attn1.forward"
    model.add_object_patch(key, functools.partial(negated, model.get_model_object(key)))


@_register
def known_inlining(model, network):
    """Fused, it goes past another node's patch on a layer."""
    self, block = SimpleNamespace(fused=True), network.transformer_blocks[0]

    def inlining(*args, **kwargs):
        layer = block.ff
        with replaced(layer, "forward", functools.partial(type(layer).forward, layer) if self.fused else layer.forward):
            return tuple(0.5 * part for part in type(block).forward(block, *args, **kwargs))

    _declare("known_inlining.inlining", {"fused_flag": "fused"}, inlines="ff")
    model.add_object_patch("diffusion_model.transformer_blocks.0.forward", inlining)
    _after(model, lambda x: -x)


@_register
def known_attention(model, network):
    def blunted(attend, q, k, v, heads, *args, **kwargs):
        is_video = q.shape[-1] == heads * network.attention_head_dim
        return attend(0.9 * q if is_video else q, k, v, heads, *args, **kwargs)

    _declare("known_attention.blunted", {})
    model.model_options["transformer_options"]["optimized_attention_override"] = blunted


@_register
def known_but_changed(model, network):
    """As after an update of its pack."""

    def reversed_(forward, x):
        return forward(x).flip(1)

    _declare("known_but_changed.reversed_", {})
    _on_each(model, network, "ff.", reversed_)


@_register
def by_global_generator(model, network):
    _after(model, lambda x: x + torch.randn_like(x) * random.random())
    model.add_callback(CallbacksMP.ON_PRE_RUN, lambda _: random.seed(0))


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
def setting(model, network):
    _undo.enter_context(replaced(network, "timestep_scale_multiplier", 500.0))


@_register
def setting_on_late_steps(model, network):
    norm = network.norm_out

    def wrapper(executor, x, timestep, *args, **kwargs):
        is_late = (timestep[0] if isinstance(timestep, (tuple, list)) else timestep).max() < 0.99
        with replaced(norm, "eps", 10.0) if is_late else ExitStack():
            return executor(x, timestep, *args, **kwargs)

    model.add_wrapper_with_key(WrappersMP.DIFFUSION_MODEL, "late", wrapper)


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


@_register
def weight_function(model, network):
    model.add_patches({"diffusion_model.proj_out.weight": (network.proj_out.weight.clone(),)})
    (entry,) = model.patches["diffusion_model.proj_out.weight"]
    model.patches["diffusion_model.proj_out.weight"] = [(*entry[:-1], lambda update: -0.5 * update)]


def _scaled_function(owner, name):
    function = getattr(owner, name)
    _undo.enter_context(replaced(owner, name, lambda *args, **kwargs: 0.5 * function(*args, **kwargs)))


@_register
def torch_function(model, network):
    _scaled_function(torch.nn.functional, "scaled_dot_product_attention")


@_register
def comfy_function(model, network):
    _scaled_function(comfy.ldm.common_dit, "rms_norm")


@_register
def other_torch_function(model, network):
    _undo.enter_context(replaced(torch.nn.functional, "silu", torch.nn.functional.relu))


@_register
def lora_function(model, network):
    _scaled_function(comfy.lora, "calculate_weight")
    _undo.callback(comfy.model_management.unload_all_models)


@_register
def deleted_block(model, network):
    comfy.model_management.unload_all_models()  # or ComfyUI would look for the block, to take an earlier LoRA off it
    blocks = network.transformer_blocks._modules
    _undo.callback(blocks.update, {"1": blocks.pop("1")})


@_register
def swapped_norm(model, network):
    _undo.callback(setattr, network, "norm_out", network.norm_out)
    network.norm_out = torch.nn.Identity()


@_register
def edited_row(model, network):
    row = network.proj_out.weight.data[37]
    _undo.callback(row.neg_)
    row.neg_()


@_register
def weight_on_late_steps(model, network):
    def wrapper(executor, x, timestep, *args, **kwargs):
        sign = -1 if timestep[1].max() < 0.99 else 1
        network.proj_out.weight.data.mul_(sign)
        try:
            return executor(x, timestep, *args, **kwargs)
        finally:
            network.proj_out.weight.data.mul_(sign)

    model.add_wrapper_with_key(WrappersMP.DIFFUSION_MODEL, "late", wrapper)


@_register
def layer_from_outside(model, network):
    """The layer has a LoRA on it, which ComfyUI applies only as it loads the weights."""

    def wrapper(executor, *args, **kwargs):
        layer = executor.class_obj.transformer_blocks[0].attn1.to_q
        return [part + layer(torch.ones(layer.in_features))[0] for part in executor(*args, **kwargs)]

    model.add_wrapper_with_key(WrappersMP.DIFFUSION_MODEL, "outside", wrapper)


@_register
def holding_a_view(model, network):
    whole = torch.ones(2)
    part = whole[:1]

    def edit(x):
        whole.mul_(-0.5)
        return x * part

    _after(model, edit)


@_register
def setting_on_comfy(model, network):
    _undo.enter_context(replaced(comfy.model_management, "their_scale", -1.0))
    _after(model, lambda x: x * getattr(comfy.model_management, "their_scale", 1.0))


@_register
def counter_on_comfy(model, network):
    def edit(x):
        comfy.utils.their_count = getattr(comfy.utils, "their_count", 0) + 1
        return x * -comfy.utils.their_count

    _undo.callback(vars(comfy.utils).pop, "their_count", None)
    _after(model, edit)


@_register
def setting_in_environment(model, network):
    _undo.enter_context(mock.patch.dict(os.environ, THEIR_SCALE="-1"))
    _after(model, lambda x: x * float(os.environ.get("THEIR_SCALE", "1")))


@_register
def setting_on_a_layer(model, network):
    layer = network.transformer_blocks[0].ff.net[2]
    _undo.enter_context(replaced(layer, "their_scale", -1.0))
    _after(model, lambda x: x * getattr(layer, "their_scale", 1.0))


@_register
def global_hook(model, network):
    layer = network.proj_out
    hook = torch.nn.modules.module.register_module_forward_hook(lambda each, _, out: -out if each is layer else out)
    _undo.callback(hook.remove)


@_register
def autocast(model, network):
    def wrapper(executor, *args, **kwargs):
        with torch.autocast("cpu", torch.bfloat16):
            return executor(*args, **kwargs)

    model.add_wrapper_with_key(WrappersMP.APPLY_MODEL, "autocast", wrapper)


@_register
def wrapper_by_batch(model, network):
    def centred(apply_model, call):
        output = apply_model(call["input"], call["timestep"], **call["c"])
        return output - 0.5 * output.mean(0)

    model.set_model_unet_function_wrapper(centred)


@_register
def model_sampling(model, network):
    """As RES4LYF's ModelSamplingAdvanced does."""

    class Theirs(comfy.model_sampling.ModelSamplingDiscreteFlow, comfy.model_sampling.CONST):
        pass

    base = model.model
    _undo.callback(setattr, base, "model_sampling", base.model_sampling)
    model.object_patches["model_sampling"] = base.model_sampling = Theirs(base.model_config)


def with_memory_factor(a, factor, nonce):
    _undo.enter_context(replaced(a.model, "memory_usage_factor", factor))
    return a


def same(a):
    return a


def empty_like(a):
    return {"samples": torch.zeros_like(a["samples"])}


def count_digests():
    digest = sameness.digest_of
    _undo.enter_context(replaced(sameness, "digest_of", lambda weight: _digests.append(weight.shape) or digest(weight)))
    _digests.clear()


def digests_counted(a):
    count = len(_digests)
    _digests.clear()
    return count


def compile_blocks(a, fullgraph=False):
    """As KJNodes' node does, with a backend that needs no compiler."""
    model, network = a.clone(), a.get_model_object("diffusion_model")
    name = "blocks" if hasattr(network, "blocks") else "transformer_blocks"
    keys = [f"diffusion_model.{name}.{index}" for index in range(len(getattr(network, name)))]
    set_torch_compile_wrapper(model, "aot_eager", keys=keys, fullgraph=fullgraph)
    return model


def with_lora_hook(a):
    """Conditioning `a` with the tiny LoRA as a hook."""
    lora = comfy.utils.load_torch_file(folder_paths.get_full_path("loras", file_name("lora")))
    return comfy.hooks.set_hooks_for_conditioning(a, comfy.hooks.create_hook_lora(lora, 0.8, 0.0))


def split_guidance(a):
    """ComfyUI's MultiGPU CFG Split, on a machine with a second device."""
    devices = [a.load_device, torch.device("cpu", 1)]
    with replaced(comfy.model_management, "get_all_torch_devices", lambda **_: devices):
        return nodes.NODE_CLASS_MAPPINGS["MultiGPU_WorkUnits"].execute(a, max_gpus=2).args[0]


def change_vae(a, how, nonce):
    decoder = a.first_stage_model.decoder
    if how == "hook":
        _undo.enter_context(decoder.conv_in.register_forward_hook(lambda _layer, _inputs, output: 0.5 * output))
    elif how == "edited_weight":
        weight = decoder.conv_in.conv.weight
        _undo.callback(weight.neg_)
        weight.neg_()
    elif how == "setting":
        _undo.enter_context(replaced(decoder.conv_in.conv, "padding_mode", "circular"))
    elif how == "torch_function":
        _scaled_function(torch.nn.functional, "silu")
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
