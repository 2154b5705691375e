"""A node pack for the tests. ComfyUI loads it beside Splitreel."""

import gc
import importlib
import importlib.abc
import importlib.util
import json
import sys
from pathlib import Path

import torch

TESTS = Path(__file__).resolve().parents[2]


class Alias(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """ComfyUI names a pack after its path. This gives the same modules under the name `splitreel`."""

    def find_spec(self, name, path=None, target=None):
        return importlib.util.spec_from_loader(name, self) if name.partition(".")[0] == "splitreel" else None

    def exec_module(self, module):
        pack = next(name for name in sys.modules if name.endswith("ComfyUI-Splitreel"))
        sys.modules[module.__name__] = importlib.import_module(pack + module.__name__.removeprefix("splitreel"))


def resolve(function):
    module, name = function.split(":")
    return getattr(importlib.import_module(module), name)


class Anything(str):
    def __ne__(self, other):
        return False


class TestCall:
    """Calls a function of the tests with JSON arguments and any linked inputs, and shows what it returns."""

    RETURN_TYPES, FUNCTION, OUTPUT_NODE, CATEGORY = (), "run", True, "tests"

    @classmethod
    def INPUT_TYPES(cls):
        required = {"function": ("STRING",), "arguments": ("STRING",)}
        return {"required": required, "optional": {"nonce": ("STRING",), "a": (Anything("*"),), "b": (Anything("*"),)}}

    def run(self, function, arguments, nonce="", **linked):
        return {"ui": {"text": [json.dumps(resolve(function)(**linked, **json.loads(arguments)))]}}


class TestMake(TestCall):
    """Likewise, but the function's result is this node's output."""

    RETURN_TYPES, OUTPUT_NODE = (Anything("*"),), False

    def run(self, function, arguments, nonce="", **linked):
        return (resolve(function)(**linked, **json.loads(arguments)),)


class TestText:
    """Stands in for a text encoder, which has no tiny form: seeded noise of the width that the model reads."""

    RETURN_TYPES, FUNCTION, CATEGORY = ("CONDITIONING",), "run", "tests"

    @classmethod
    def INPUT_TYPES(cls):
        required = {"family": (["video", "2.0", "2.3", "2.5", "wan"],), "seed": ("INT", {"default": 0})}
        return {"required": required, "optional": {"connect": ("BOOLEAN", {"default": True})}}

    def run(self, family, seed, connect=True):
        width = {"video": 48, "2.0": 48, "2.3": 96, "2.5": 192, "wan": 48}[family]
        context = torch.randn(1, 11, width, generator=torch.Generator().manual_seed(seed))
        padded = {"attention_mask": (torch.arange(11) < 6 + seed % 3).long()[None]}
        return ([[context, padded if family == "video" else {"unprocessed_ltxav_embeds": connect}]],)


class TestScaleOutputs:
    """A pack's patch as they usually are: the node's own code, as object patches. These are outside the blocks."""

    RETURN_TYPES, FUNCTION, CATEGORY = ("MODEL",), "run", "tests"

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"model": ("MODEL",)}}

    def run(self, model):
        model = model.clone()
        for key in ("diffusion_model.proj_out.forward", "diffusion_model.audio_proj_out.forward"):
            model.add_object_patch(key, lambda x, forward=model.get_model_object(key): 0.5 * forward(x))  # noqa: B008
        return (model,)


class TestLoader:
    """Builds a model or a VAE from a state dict, as other packs' loaders do, so that no loader is recorded."""

    RETURN_TYPES, FUNCTION, CATEGORY = ("MODEL", "VAE"), "run", "tests"

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"model_name": ("STRING",), "vae_name": ("STRING",), "twist": ("STRING",)}}

    def run(self, **inputs):
        return resolve("stock.stand_ins:load_own_way")(**inputs)


async def pool_status(request):
    """All that the pack knows of a pool, with the process ids and counts that its own route leaves out."""
    return sys.modules["aiohttp.web"].json_response(resolve("support.in_server:status")(request.query["devices"]))


async def trust_speeds(_app):
    """On a busy machine, any run might gain a notice about the workers' speeds. This runs once all packs are loaded."""
    if any(name.endswith("ComfyUI-Splitreel") for name in sys.modules):
        resolve("support.in_server:doubt_speeds")(None)


if "comfy" in sys.modules and str(TESTS) not in sys.path:
    sys.path.append(str(TESTS))
    sys.meta_path.insert(0, Alias())
    sys.modules["server"].PromptServer.instance.routes.get("/test/pool")(pool_status)
    sys.modules["server"].PromptServer.instance.app.on_startup.append(trust_speeds)
    resolve("support.fork_server:install")()
    gc.freeze()  # ComfyUI collects after prompts, and would walk every library's objects each time

NODE_CLASS_MAPPINGS = {node.__name__: node for node in (TestCall, TestMake, TestText, TestScaleOutputs, TestLoader)}
