"""Tiny text encoders, and what other packs do to them. Runs inside ComfyUI."""

from pathlib import Path

import comfy.model_management as mm
import comfy.model_patcher
import comfy.ops
import comfy.sd
import comfy.sd1_clip
import folder_paths
import tokenizers
import torch
from comfy.text_encoders import gemma4, lt
from safetensors.torch import load_file, save_file
from stock import calls, dynamic_vram

from splitreel.benchmarks import ltx_files, prompt_nodes, text_files
from splitreel.comfyui.caller import clip_proxy
from splitreel.comfyui.caller.fallback import Fallback
from splitreel.comfyui.caller.model_proxy import launch_model
from splitreel.comfyui.families.ltx.tiny import randomise
from splitreel.parallel.hooks import replaced
from splitreel.parallel.weights.checkpoint import read_header
from splitreel.workers.caller import executors
from splitreel.workers.caller.config import ParallelConfig
from support import rigs
from support.in_server import difference, load_model, noise_image

FILES = {"umt5": ["umt5"], "umt5-fp8": ["umt5-fp8"], "gemma": ["gemma", "projection"], "gemma4": ["gemma4"]}
_held = []


def _path(name, folder="text_encoders"):
    return Path(folder_paths.models_dir, folder, f"tiny-{name}.safetensors")


def write():
    text_files.write_umt5(_path("umt5"), 96, 6)
    text_files.write_gemma(_path("gemma"), _path("projection"), 32, 2, (128, 64))
    write_gemma4()
    weights, lora, generator = load_file(_path("umt5")), {}, torch.Generator().manual_seed(0)
    layers = [name.removesuffix(".weight") for name in weights if name.endswith((".q.weight", ".wo.weight"))]
    for layer in [*layers, "shared"]:
        rows, columns = weights[f"{layer}.weight"].shape
        for half, shape in (("down", (4, columns)), ("up", (rows, 4))):
            key = f"text_encoders.umt5xxl.transformer.{layer}.lora_{half}.weight"
            lora[key] = 0.1 * torch.randn(shape, generator=generator)
    save_file(lora, _path("umt5-lora", "loras"))
    for layer in layers:  # as in the file that Wan's templates name
        scale = weights[f"{layer}.weight"].float().abs().max() / 400
        weights[f"{layer}.weight"] = (weights[f"{layer}.weight"] / scale).to(torch.float8_e4m3fn)
        weights[f"{layer}.scale_weight"] = scale
    weights["scaled_fp8"] = torch.zeros(0, dtype=torch.float8_e4m3fn)
    save_file(weights, _path("umt5-fp8"), read_header(_path("umt5")).metadata)


def write_gemma4():
    """LTX-2.5's, in one file with its projection. Its scalars are buffers in float32, which ComfyUI's loader rounds."""
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 6, "vocab_size": 128}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 1}
    model = gemma4.Gemma4Transformer(gemma4.Gemma4_12B_Config(**sizes), "cpu", torch.float32, comfy.ops.manual_cast)
    projection = lt.DualLinearProjection(32 * 7, 128, 64, operations=comfy.ops.manual_cast)
    weights = ltx_files.weights_of(randomise(model), "model.")
    weights |= ltx_files.weights_of(randomise(projection), "text_embedding_projection.")
    weights |= {name: torch.tensor([0.7]) for name in weights if name.endswith("layer_scalar")}
    letters = tokenizers.Tokenizer(tokenizers.models.BPE({chr(number): number for number in range(128)}, []))
    weights["tokenizer_json"] = torch.tensor(list(letters.to_str().encode()), dtype=torch.uint8)
    weights["model.layers.47.self_attn.q_norm.weight"] = torch.zeros(1)  # by which ComfyUI knows it
    ltx_files.save(_path("gemma4"), weights, {"type": "LTXV", "options": {"_model_config": sizes}})


def write_clip_l():
    """At its released size, which Load CLIP needs, and an embedding for it."""
    encoder = randomise(comfy.sd1_clip.SDClipModel(dtype=torch.float32).transformer)
    save_file(encoder.state_dict(), _path("clip-l"))
    ltx_files.save(_path("style", "embeddings"), {"emb_params": torch.randn(2, 768)}, {})


def with_an_image():
    """H3's encoder on three workers that spread its layers. How far that is from stock, and another image is."""
    text_files.write_qwen(_path("qwen"), 64, 3)
    clip, three = prompt_nodes.load_clip([str(_path("qwen"))]), ParallelConfig("cpu:3", weights="shard")
    image = noise_image(1)
    with rigs.rigged(three, strict=True):
        launched = clip_proxy.launch_clip(clip, three)
        ours, theirs, other = (
            each.encode_from_tokens_scheduled(each.tokenize("a fox", images=[picture]))
            for each, picture in ((launched, image), (clip, image), (clip, 1 - image))
        )
        return [compare(ours, theirs)["error"], compare(other, theirs)["error"], len(launched.dispatcher.handle.costs)]


def load(name):
    return prompt_nodes.load_clip([str(_path(each)) for each in FILES[name]])


def load_own_way(name):
    """As a pack's loader does: from tensors, so that no loader is recorded."""
    clip = load(name)
    clip.patcher.cached_patcher_init = None
    return clip


def halve_a_layer(a):
    clip = a.clone()
    key = "umt5xxl.transformer.encoder.final_layer_norm.forward"
    clip.patcher.add_object_patch(key, lambda x, forward=clip.patcher.get_model_object(key): 0.5 * forward(x))  # noqa: B008
    return clip


def as_subclass(a):
    class Doubling(comfy.sd.CLIP):
        def encode_from_tokens_scheduled(self, *args, **kwargs):
            return [[2 * cond, more] for cond, more in super().encode_from_tokens_scheduled(*args, **kwargs)]

    clip = a.clone()
    clip.__class__ = Doubling
    return clip


def compare(a, b):
    """The largest difference between two conditionings, which must agree in all but their tensors' values."""
    errors = []
    for (ours, our_extras), (theirs, their_extras) in zip(a, b, strict=True):
        assert our_extras.keys() == their_extras.keys() and theirs.std() > 0
        for mine, other in [(ours, theirs), *((our_extras[key], their_extras[key]) for key in our_extras)]:
            if isinstance(other, torch.Tensor):
                assert (mine.shape, mine.dtype) == (other.shape, other.dtype)
                errors.append((mine - other).abs().max().item())
            else:
                assert mine == other
    return {"error": max(errors), "entries": len(a)}


def equal(a, b):
    return {"error": float(a != b), "entries": len(a)}


def prepare(devices, **rig):
    """Have the workers running, with a rig or none, and forget the texts that have been encoded."""
    parallel_config = ParallelConfig(devices)
    executors.finish_ahead(executors.executor_for(parallel_config.device_set()))
    rigs.install(parallel_config, fresh=False, **rig)
    clip_proxy._results.clear()


def last_call(devices):
    """Each worker's costs."""
    return executors.executor_for(ParallelConfig(devices).device_set()).recent_costs[-1]


def between_samplings(spare):
    """A text between two calls of a transformer, on cards that have so many `spare` bytes beside its weights."""
    two = ParallelConfig("cpu:2", layout="ulysses")
    with rigs.rigged(two, copies=True, upload_rate=1e9):
        model, clip = launch_model(load_model("2.5"), two), load("umt5")
        call, handle = calls.make_call(model.model.diffusion_model, "plain"), model.dispatcher.handle
        calls.run(model, call)
        capacity = [held + more for held, more in zip(handle.call("resident_bytes"), spare, strict=True)]
        rigs.install(two, fresh=False, copies=True, upload_rate=1e9, capacity=capacity)
        launched, facts = clip_proxy.launch_clip(clip, two), {"uploads": []}
        for text in ("a fox", "a hare"):
            error = difference(launched.encode(text), clip.encode(text))["absolute"]
            assert error <= 1e-4
            facts["uploads"].append([cost["uploaded_bytes"] for cost in launched.dispatcher.handle.costs])
        calls.run(model, call)
        moved = [cost["uploaded_bytes"] for cost in handle.costs]
        return facts | {"note": handle.executor.notes["text encoder"], "moved": moved}


def hold_transformer():
    """The bytes that it then holds of each card."""
    two = ParallelConfig("cpu:2", layout="ulysses")
    rigs.install(two, copies=True, upload_rate=1e9)
    _held.append(model := launch_model(load_model("2.5"), two))
    calls.run(model, calls.make_call(model.model.diffusion_model, "plain"))
    return model.dispatcher.handle.call("resident_bytes")


def let_go_of_transformer():
    return _held.pop().dispatcher.handle.call("resident_bytes")


def as_on_a_card(is_loaded):
    """Where weights must be brought to a card: the calls that reach the workers, and whether the bits are stock's."""
    two, clip = ParallelConfig("cpu:2"), load("umt5")
    with rigs.rigged(two, copies=True, upload_rate=1e9), rigs.forced_copies():
        launched = clip_proxy.launch_clip(clip, two)
        if not is_loaded:
            clip.patcher.detach()
        before = launched.dispatcher.handle.executor.calls
        is_same = torch.equal(launched.encode("a fox"), clip.encode("a fox"))
        return [launched.dispatcher.handle.executor.calls - before, is_same]


class DynamicEncoder(dynamic_vram.DynamicOnCpu):
    def __new__(cls, *_, **__):
        return object.__new__(cls)

    def _make_resident(self, path, layer):
        with replaced(self.model, "get_dtype_inference", lambda: torch.float32):
            super()._make_resident(path, layer)


def under_dynamic_vram(name):
    """With a LoRA: the workers' error against the dynamic patcher, and the classic patcher's."""
    with replaced(comfy.model_patcher, "CoreModelPatcher", DynamicEncoder):
        dynamic = load(name)
    lora, two = load_file(_path("umt5-lora", "loras")), ParallelConfig("cpu:2")
    launched = clip_proxy.launch_clip(dynamic, two, Fallback("error"))
    ours, theirs, classic = (
        comfy.sd.load_lora_for_models(None, each, lora, 0, 0.8)[1].encode("a fox")
        for each in (launched, dynamic, load(name))
    )
    mm.unload_model_and_clones(dynamic.patcher)
    return [difference(each, theirs)["absolute"] for each in (ours, classic)]
