"""Single calls of the network, stock against launched. Runs inside ComfyUI."""

import gc
from dataclasses import replace
from pathlib import Path

import comfy.cli_args
import comfy.model_management
import comfy.sd
import comfy.utils
import folder_paths
import torch
from stock.inspector import mapped_share

from splitreel.comfyui.caller.model_proxy import launch_model
from splitreel.comfyui.families.ltx import tiny as ltx_tiny
from splitreel.parallel.hooks import replaced
from splitreel.parallel.packet import map_leaves
from splitreel.workers.caller.config import ParallelConfig
from splitreel.workers.caller.model_handle import ModelHandle
from support import rigs
from support.in_server import difference, load_model
from support.ltx_files import FILES

OPTIONS = {
    "stg": {"stg_self_attn_blocks": frozenset([1])},
    "isolated": {"a2v_cross_attn": False, "v2a_cross_attn": False},
    "a2v_off": {"a2v_cross_attn": False},
}
GUIDED = ("guides", "guides_strength", "guides_mask", "guides_hidden", "iclora")
VIDEO_KINDS = ("plain", "prime", "two_tokens", "i2v", "inpaint", *GUIDED)
AUDIO_KINDS = (*OPTIONS, "i2v_audio_given", "ref_audio", "generated_keyframes", "video_only")


def make_call(network, kind, batch=2):
    """Arguments as ComfyUI's sampler passes them."""
    torch.manual_seed(0)
    frames, height, width = {"prime": (1, 1, 13), "two_tokens": (2, 1, 1)}.get(kind, (5, 2, 4))
    size, with_audio = height * width, hasattr(network, "audio_inner_dim")
    video, audio = torch.randn(batch, 128, frames, height, width), torch.randn(batch, 8, 13, 16)
    sigma = video_time = audio_time = torch.tensor([0.9, 0.6])[:batch]
    call = {"context": torch.randn(batch, 8, ltx_tiny.text_width(network)), "frame_rate": 24.0, "control": None}
    call["attention_mask"] = None if with_audio else (torch.arange(8) < torch.tensor([[5], [8]])[:batch]).long()
    call["transformer_options"] = {"sigmas": sigma, "cond_or_uncond": [0], **OPTIONS.get(kind, {})}
    mask = torch.ones_like(video)
    if kind.startswith("i2v"):
        mask[:, :, 0] = 0
    if kind == "inpaint":
        mask[:, :, 1:, :, :3] = 0
    if kind in GUIDED:
        strength = {"guides": 1.0, "iclora": 1.0, "guides_hidden": 0.0}.get(kind, 0.7)
        mask[:, :, -2:] = 1 - strength
        cells = network.patchifier.get_latent_coords(2, height, width, batch, "cpu")
        call["keyframe_idxs"] = cells * torch.tensor([8, 32, 32]).view(1, 3, 1, 1)
        entries = [{"pre_filter_count": size, "strength": strength, "latent_shape": [1, height, width]} for _ in "ab"]
        call["guide_attention_entries"] = entries
        if kind == "guides_mask":
            entries[0]["pixel_mask"] = torch.rand(1, 1, 1, 4, 8)
        if kind == "iclora":  # a guide at half resolution keeps one cell in four
            mask[:, :, -2:, 1::2] = mask[:, :, -2:, :, 1::2] = -1
    if not mask.eq(1).all() or kind in GUIDED:
        call["denoise_mask"] = mask
        video_time = (mask[:, 0].flatten(1) * sigma[:, None]).unsqueeze(-1)
    if kind == "i2v_audio_given":
        call["audio_denoise_mask"], audio_time = torch.zeros_like(audio), torch.zeros(batch, 13, 1)
    if kind == "ref_audio":
        call["ref_audio"] = {"tokens": torch.randn(1, 5, 128)}
    if kind == "generated_keyframes":
        call["generated_keyframes"] = {"tokens_per_frame": size, "first_latent_frame": 2, "num_keyframes": 1}
    if not with_audio:
        return {"x": video, "timestep": video_time, **call}
    return {"x": [video] if kind == "video_only" else [video, audio], "timestep": (video_time, audio_time), **call}


def with_lora(model, strength=1.0):
    lora = comfy.utils.load_torch_file(str(Path(folder_paths.models_dir, FILES["lora"])))
    return comfy.sd.load_lora_for_models(model, None, lora, strength, 0)[0]


def loaded(model):
    comfy.model_management.load_models_gpu([model])
    return model.model.diffusion_model


def run(model, call):
    dtype, device = model.model.get_dtype_inference(), model.load_device

    def place(leaf, cast=True):
        if not isinstance(leaf, torch.Tensor):
            return leaf
        return leaf.to(device, dtype if cast and leaf.is_floating_point() else leaf.dtype)

    timestep = map_leaves(call["timestep"], lambda leaf: place(leaf, cast=False))
    return loaded(model)(**map_leaves(call, place) | {"timestep": timestep})


def compare(name, parallel_config, kinds=None, lora=False, dtype=None):
    """The error of every kind of call that the model `name` takes, and of its text connectors."""
    stock = load_model(name, dtype and getattr(torch, dtype))
    stock = with_lora(stock) if lora else stock
    launched, network = launch_model(stock, ParallelConfig(**parallel_config)), stock.model.diffusion_model
    errors = {}
    if hasattr(network, "audio_inner_dim") and kinds is None:
        text = torch.randn(1, 9, 48 if name == "2.0" else ltx_tiny.text_width(network))
        text = text.to(stock.load_device, stock.model.get_dtype_inference())
        errors["text"] = difference(
            *(loaded(m).preprocess_text_embeds(text, unprocessed=True) for m in (launched, stock))
        )
    for kind in kinds or VIDEO_KINDS + AUDIO_KINDS * hasattr(network, "audio_inner_dim"):
        call = make_call(network, kind)
        errors[kind] = difference(run(launched, call), run(stock, call))
    return errors


def costs(name, parallel_config, kind="plain", calls=1):
    """Each rank's traffic and resident bytes for a call, after the first has loaded and checked everything."""
    launched = launch_model(load_model(name), ParallelConfig(**parallel_config))
    network = launched.model.diffusion_model
    for _ in range(calls + 1):
        run(launched, make_call(network, kind, batch=1))
    handle = launched.dispatcher.handle
    stored = comfy.utils.load_torch_file(str(Path(folder_paths.models_dir, FILES[name])))
    block_bytes = sum(tensor.nbytes for key, tensor in stored.items() if ".transformer_blocks." in key)
    return {
        "costs": handle.costs,
        "blocks": len(network.transformer_blocks),
        "bytes": handle.call("resident_bytes"),
        "block_bytes": block_bytes,
    }


def with_a_free_link(parallel_config):
    """A call's error and collectives on workers that take their link for endlessly quick, and so divide the text."""
    stock = load_model("2.5")
    launched = launch_model(stock, ParallelConfig(**parallel_config))
    call, handle = make_call(stock.model.diffusion_model, "plain"), launched.dispatcher.handle
    run(launched, call)
    pool = handle.executor.live_pool
    measured = pool.speeds
    pool.use_speeds(measured._replace(topology=replace(measured.topology, bandwidth=1e30, latency=0.0)))
    try:
        error = difference(run(launched, call), run(stock, call))
    finally:
        pool.use_speeds(measured)
    blocks = len(stock.model.diffusion_model.transformer_blocks)
    return error["absolute"], [cost["collectives"].get("text", 0) / blocks for cost in handle.costs]


def with_other_texts(parallel_config):
    stock = load_model("2.0")
    first = make_call(stock.model.diffusion_model, "plain")
    return change_texts(stock, first, "diffusion_model.transformer_blocks.0.attn2.to_v.bias", parallel_config)


def change_texts(stock, first, bias, parallel_config):
    """Calls that go back and forth between two texts, change a `bias` that reads the text, and then leave autocast."""
    launched = launch_model(stock, ParallelConfig(**parallel_config))
    calls = [first, first | {"context": first["context"].flip(1) * 2}] * 2
    errors = {str(index): difference(run(launched, call), run(stock, call)) for index, call in enumerate(calls)}
    inspector = ModelHandle(ParallelConfig(**parallel_config), "tests.stock.inspector:Inspector", None)
    kept, patched = inspector.call("most_texts_kept"), [launched.clone(), stock.clone()]
    run(launched, first)
    for model in patched:
        assert model.add_patches({bias: (torch.ones_like(stock.model.get_parameter(bias)),)})
    errors["patched"] = difference(*(run(model, first) for model in patched))
    with torch.autocast("cpu", torch.bfloat16):
        run(launched, first)
    errors["after autocast"] = difference(run(launched, first), run(stock, first))
    return {"errors": errors, "texts_kept": kept}


def lora_effects(parallel_config):
    """One launched model, with a LoRA added after the launcher, changed and removed."""
    stock = load_model("2.5")
    launched, call = (
        launch_model(stock, ParallelConfig(**parallel_config)),
        make_call(stock.model.diffusion_model, "plain"),
    )
    base = run(launched, call)
    return {
        "effect": difference(run(with_lora(launched), call), base),
        "full": difference(run(with_lora(launched), call), run(with_lora(stock), call)),
        "half": difference(run(with_lora(launched, 0.5), call), run(with_lora(stock, 0.5), call)),
        "removed": difference(run(launched, call), base),
    }


def rig(parallel_config, **options):
    rigs.install(ParallelConfig(**parallel_config), **options)


def kept_loras(parallel_config):
    """How many sets of LoRA tensors the workers keep: with a LoRA, after a second load of it, and once it is gone."""
    launched = launch_model(load_model("2.5"), ParallelConfig(**parallel_config))
    handle, call = launched.dispatcher.handle, make_call(launched.model.diffusion_model, "plain")

    def after_running(model):
        run(model, call)
        return len(handle.executor.input_caches[handle._key]._slots.keys() - {"patches"})

    def forget():
        comfy.model_management.unload_model_and_clones(launched)
        gc.collect()

    forget()
    first, second = with_lora(launched), with_lora(launched, 0.5)
    counts = [after_running(first), after_running(second), after_running(launched)]
    del first, second
    forget()
    return [*counts, after_running(launched)]


def fp8_worker(parallel_config):
    """The error under weight_dtype=fp8, and whether a worker has made a private copy of a weight that it streams."""
    stock = load_model("2.5", torch.float8_e4m3fn)
    launched, call = (
        launch_model(stock, ParallelConfig(**parallel_config)),
        make_call(stock.model.diffusion_model, "plain"),
    )
    error = difference(run(launched, call), run(stock, call))
    return error, ModelHandle(ParallelConfig(**parallel_config), "tests.stock.inspector:Inspector", None).call(
        "mapped_shares"
    )


def under_highvram():
    """The share of the caller's weights that are views of the file, and the errors, as the graph changes."""
    stock = load_model("2.5")
    network, call = stock.model.diffusion_model, make_call(stock.model.diffusion_model, "plain")
    expected, launched = run(stock, call), launch_model(stock, ParallelConfig("cpu:2", layout="ulysses"))
    with replaced(comfy.cli_args.args, "highvram", True):
        shares = [mapped_share(network)]
        errors = [difference(run(launched, call), expected)["absolute"]]
        shares.append(mapped_share(network))
        errors.append(difference(run(stock, call), expected)["absolute"])
        return [*shares, mapped_share(network)], errors
