"""The nodes that a whole prompt on scale models needs. Servers load this file by itself, outside the package."""

from __future__ import annotations

import gc
import importlib.util
import json
import sys
from pathlib import Path
from typing import Any

import comfy.sd
import folder_paths
import torch
from safetensors import safe_open


def load_clip(paths: list[str]) -> Any:
    """As Load CLIP does, but with the sizes that the first file gives."""
    with safe_open(paths[0], "pt") as file:
        config = json.loads(file.metadata()["config"])
    return comfy.sd.load_clip(paths, None, comfy.sd.CLIPType[config["type"]], config["options"])


class BenchLoadClip:
    """Texts are padded to `tokens`, in place of the released length."""

    RETURN_TYPES, FUNCTION = ("CLIP",), "run"

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        files = (folder_paths.get_filename_list("text_encoders"),)
        return {"required": {"clip_name": files, "tokens": ("INT",)}, "optional": {"second_name": files}}

    def run(self, tokens: int, **names: str) -> tuple[Any]:
        clip = load_clip([folder_paths.get_full_path_or_raise("text_encoders", names[key]) for key in sorted(names)])
        getattr(clip.tokenizer, clip.tokenizer.clip).min_length = tokens
        return (clip,)


class BenchLoadSizedVAE:
    """Load VAE, for a file of `h3_vae_files`. Workers on `devices`, if any, must learn to read its sizes too."""

    RETURN_TYPES, FUNCTION = ("VAE",), "run"

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {"required": {"vae_name": (folder_paths.get_filename_list("vae"),), "devices": ("STRING",)}}

    def run(self, vae_name: str, devices: str) -> Any:
        pack = Path(__file__).resolve().parents[1]
        name = str(pack).replace(".", "_x_")  # as ComfyUI names it
        if name not in sys.modules:  # the stock server gets the package, but none of its nodes or hooks
            spec = importlib.util.spec_from_file_location(name, pack / "__init__.py")
            assert spec is not None and spec.loader is not None
            spec.loader.exec_module(sys.modules.setdefault(name, importlib.util.module_from_spec(spec)))
        files = importlib.import_module(f"{name}.benchmarks.h3_vae_files")
        files.fit(*[files.ParallelConfig(devices)] if devices else [])
        return sys.modules["nodes"].VAELoader().load_vae(vae_name)


class BenchBareConditioning:
    """Drops all but the tensor, and so any request that the model pad it to the released length."""

    RETURN_TYPES, FUNCTION = ("CONDITIONING",), "run"

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {"required": {"conditioning": ("CONDITIONING",)}}

    def run(self, conditioning: list[Any]) -> tuple[Any]:
        return ([[tensor, {}] for tensor, _ in conditioning],)


class BenchRandom:
    """Noise of a `shape` such as "1 16 3 30 52", as a latent and as an encoded text."""

    RETURN_TYPES, FUNCTION = ("LATENT", "CONDITIONING"), "run"

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {"required": {"shape": ("STRING",), "seed": ("INT",)}}

    def run(self, shape: str, seed: int) -> tuple[Any, Any]:
        noise = torch.randn(*map(int, shape.split()), generator=torch.Generator().manual_seed(seed))
        return {"samples": noise}, [[noise, {}]]


class BenchResult:
    """In place of saving a video, whose compression would hide any error."""

    RETURN_TYPES, FUNCTION, OUTPUT_NODE = (), "run", True

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        results = {"images": ("IMAGE",), "audio": ("AUDIO",), "latent": ("LATENT",)}
        return {"required": {"keep": ("BOOLEAN",)}, "optional": results}

    def run(self, keep: bool, images: Any = None, audio: Any = None, latent: Any = None) -> tuple[()]:
        if keep:
            result = [images, audio and audio["waveform"], latent and latent["samples"].unbind()]
            torch.save(result, Path(folder_paths.get_output_directory(), "result.pt"))
        return ()


NODE_CLASS_MAPPINGS = {node.__name__: node for node in (BenchBareConditioning, BenchRandom, BenchResult)}
# The loaders stand in for ComfyUI's own. As a pack's, their models would be compared with the workers' in full.
sys.modules["nodes"].NODE_CLASS_MAPPINGS.update({node.__name__: node for node in (BenchLoadClip, BenchLoadSizedVAE)})
# ComfyUI collects garbage after a prompt, which is during the next round. This spares it the walk over its own modules.
gc.freeze()
