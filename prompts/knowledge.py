"""What is known of nodes and files by their names. A prompt has no types, and there may be no server to ask."""

from __future__ import annotations

import re
from typing import Literal

from .reading import Node

LAUNCHER = "SplitreelLauncher"
Kind = Literal["model", "vae", "latent", "conditioning"]
SOCKETS: tuple[Kind, Kind] = ("model", "vae")  # the launcher's, in order

# Inputs that carry a kind to a node's output; then those of bundles, which carry every kind; then those of switches.
_CARRIERS = {
    "model": re.compile(r"model(_?\d+|_[ab])?|unet|pipeline", re.I),
    "vae": re.compile(r"(video_)?vae", re.I),
    "latent": re.compile(r"(?!audio)\w*(latent|samples)(?!_upscale)\w*", re.I),
    "conditioning": re.compile(r"positive|negative|conditioning\w*", re.I),
}
_BUNDLE = re.compile(r"guider|base_ctx|ctx_\d+|(basic_)?pipe")
_SWITCH = re.compile(r"on_(true|false)|(any|input|value|source)(thing)?_?(\d*|[ab])|(tt|ff)_value|[ab]|\*?", re.I)
_MODEL_FILE = re.compile(r"\.(safetensors|sft|gguf|ckpt|pt|pth)$", re.I)
_FAMILY_IN_NAME = {
    "LTX": re.compile(r"(?<![a-z])ltx|ltx[-_ ]?(\d|v)", re.I),
    "Wan": re.compile(r"(?<![a-z])wan(?![a-z])|wan(video|[-_ ]?2[._]?[12])|causal[-_]forcing", re.I),
    "other": re.compile(r"(?<![a-z])(flux|qwen|hunyuan|sdxl|minimax|z[-_]?image)", re.I),
}
_NOT_FOR_VIDEO = re.compile(r"audio|^tae", re.I)

_CHANGES_THE_NETWORK = "it changes how the network reads its input"
_OWN_ATTENTION = "its model has a self-attention of its own"
_INJECTS = "it applies its LoRA by injection, which Load LoRA does not"
# Nodes behind which the launcher still gives the same video, but on one device.
UNSPLIT_NODES = {
    "LTXReferenceEnable": _CHANGES_THE_NETWORK,
    "LTXIdentityOverlapConditioning": _CHANGES_THE_NETWORK,
    "LoraLoaderBypass": _INJECTS,
    "LoraLoaderBypassModelOnly": _INJECTS,
    "WanAnimate2ToVideo": _OWN_ATTENTION,
    "ARVideoI2V": _OWN_ATTENTION,
    "WanInfiniteTalkToVideo": "it puts its own code into every block",
}
# Likewise, but only before the launcher.
UNSPLIT_BEFORE_LAUNCHER = {"MultiGPU_WorkUnits": "it divides the work itself"}


def class_of(node: Node) -> str:
    """Empty for a node that the browser did not know when it made the prompt."""
    return str(node.get("class_type") or "")


def carriers(names: list[str], kind: Kind) -> list[str]:
    """Which of a node's linked inputs `kind` comes through. An input of its own overrides the one in a bundle."""
    guiders = [name for name in names if name == "guider" and kind in ("model", "conditioning")]
    for pattern in (_CARRIERS[kind], _BUNDLE, _SWITCH):
        if found := [name for name in names if pattern.fullmatch(name)]:
            return guiders or found
    return []


def is_bundle(input_name: str, source: Node) -> bool:
    """Whether that input, fed by `source`, holds something other than a bare model or VAE."""
    return bool(_BUNDLE.fullmatch(input_name)) or "Context" in class_of(source)


def is_sampler(node: Node, linked: list[str]) -> bool:
    if class_of(node).startswith("Splitreel"):
        return "pipeline" in linked
    has_noise = any(name in node["inputs"] for name in ("noise", "seed", "noise_seed"))
    has_latent = any(_CARRIERS["latent"].fullmatch(name) for name in linked)
    has_model = "model" in linked or "guider" in linked
    return has_model and (
        "sampler" in class_of(node).lower() or (has_noise and has_latent and "Context" not in class_of(node))
    )


def is_decoder(node: Node, linked: list[str]) -> bool:
    name = class_of(node).lower()
    return "decode" in name and "audio" not in name and any(_CARRIERS["vae"].fullmatch(each) for each in linked)


def file_names(loader: Node) -> list[str]:
    """Without their folders, whose names say nothing of the files."""
    paths = [value for value in loader["inputs"].values() if isinstance(value, str) and _MODEL_FILE.search(value)]
    return [re.split(r"[/\\]", path)[-1] for path in paths]


def family_by_name(loader: Node) -> str | None:
    """ "other" for a model that the launcher does not split, and None where the name does not tell."""
    if class_of(loader) == "SplitreelLoadPipeline":
        return "pipeline"
    names = file_names(loader)
    return next((family for family, pattern in _FAMILY_IN_NAME.items() if any(map(pattern.search, names))), None)


def family_of_conditioning(node: Node) -> str | None:
    """A fine-tune may have any name, but it is sampled with its family's conditioning."""
    return next((family for family in ("LTX", "Wan") if class_of(node).startswith(family)), None)


def has_own_types(user: Node, loader: Node) -> bool:
    """Whether a Wan sampler or decoder is of a pack whose models are not ComfyUI's, as WanVideoWrapper's are not."""
    takes_conditioning = any(name in user["inputs"] for name in ("positive", "guider", "vae", "pipe", "basic_pipe"))
    return "WanVideo" in class_of(loader) or not takes_conditioning


def is_video_vae(loader: Node) -> bool:
    """Not an audio VAE, and not a tiny one for previews."""
    return not any(map(_NOT_FOR_VIDEO.search, file_names(loader))) or "ckpt_name" in loader["inputs"]
