"""What is known of nodes and files by their names. A prompt has no types, and there may be no server to ask."""

from __future__ import annotations

import re
from collections.abc import Collection
from typing import Literal

from .reading import Node, links_into
from .signs import OTHER, PIPELINE, Signs, families

LAUNCHER = "SplitreelLauncher"
Kind = Literal["model", "vae", "clip", "latent", "conditioning"]
SOCKETS: tuple[Kind, ...] = ("model", "vae", "clip")  # the launcher's, in the order of its outputs

_LONGEST_NAME = 255  # of a class, an input or a file. Patterns read no more, so that their time is bounded
# Inputs that carry a kind to a node's output; then those of bundles, which carry every kind; then those of switches.
_CARRIERS = {
    "model": re.compile(r"model(_?\d+|_[ab])?|unet|pipeline", re.I),
    "vae": re.compile(r"(video_)?vae", re.I),
    "clip": re.compile(r"clip(_?\d+)?", re.I),
    "latent": re.compile(r"(?!audio)\w*(latent|samples)(?!_upscale)\w*", re.I),
    "conditioning": re.compile(r"positive|negative|conditioning\w*", re.I),
}
_BUNDLE = re.compile(r"guider|base_ctx|ctx_\d+|(basic_)?pipe")
_SWITCH = re.compile(r"on_(true|false)|(any|input|value|source)(thing)?_?(\d*|[ab])|(tt|ff)_value|[ab]|\*?", re.I)
_PICTURE = re.compile(r"pixels|image|_frame$|_video$", re.I)
_MODEL_FILES = (".safetensors", ".sft", ".gguf", ".ckpt", ".pt", ".pth")
_OTHER_MODELS = re.compile(r"(?<![a-z])(flux|qwen|hunyuan|sdxl|z[-_]?image)", re.I)
_STOCK_TEXT_LOADERS = re.compile(r"(Dual|Triple|Quadruple)?CLIPLoader|CheckpointLoader(Simple)?")
_NOT_FOR_VIDEO = re.compile(r"audio|^tae", re.I)

_INJECTS = "it applies its LoRA by injection, which Load LoRA does not"
_UNSPLIT_NODES = {"LoraLoaderBypass": _INJECTS, "LoraLoaderBypassModelOnly": _INJECTS}
_UNSPLIT_BEFORE_LAUNCHER = {"MultiGPU_WorkUnits": "it divides the work itself"}


def class_of(node: Node) -> str:
    """Empty for a node that the browser did not know when it made the prompt."""
    return str(node.get("class_type") or "")[:_LONGEST_NAME]


def unsplit_nodes(before_launcher: bool) -> dict[str, str]:
    """By class: why the launcher gives the same video behind such a node, but on one device."""
    by_family = {name: why for family in families() for name, why in family.unsplit_nodes.items()}
    return _UNSPLIT_NODES | by_family | (_UNSPLIT_BEFORE_LAUNCHER if before_launcher else {})


def carriers(names: Collection[str], kind: Kind) -> list[str]:
    """Which of a node's linked inputs `kind` comes through. An input of its own overrides the one in a bundle."""
    if "guider" in names and kind in ("model", "conditioning"):
        return ["guider"]
    for pattern in (_CARRIERS[kind], _BUNDLE, _SWITCH):
        if found := [name for name in names if pattern.fullmatch(name[:_LONGEST_NAME])]:
            return found
    return []


def takes(linked: Collection[str], kind: Kind) -> bool:
    """Whether one of these inputs is for `kind` itself."""
    return any(_CARRIERS[kind].fullmatch(name[:_LONGEST_NAME]) for name in linked)


def is_bundle(input_name: str, source: Node) -> bool:
    """Whether that input, fed by `source`, holds something other than a bare model or VAE."""
    return bool(_BUNDLE.fullmatch(input_name)) or "Context" in class_of(source)


def is_switch(node: Node) -> bool:
    return bool(re.search("switch|if_?else", class_of(node), re.I)) and "Context" not in class_of(node)


def is_sampler(node: Node, linked: Collection[str]) -> bool:
    if class_of(node).startswith("Splitreel"):
        return "pipeline" in linked
    has_noise = any(name in node["inputs"] for name in ("noise", "seed", "noise_seed"))
    has_model = "model" in linked or "guider" in linked
    return has_model and (
        "sampler" in class_of(node).lower()
        or (has_noise and takes(linked, "latent") and "Context" not in class_of(node))
    )


def is_decoder(node: Node, linked: Collection[str]) -> bool:
    name = class_of(node).lower()
    return "decode" in name and "audio" not in name and takes(linked, "vae")


def is_encoder(node: Node, linked: Collection[str]) -> bool:
    """VAE Encode, an image-to-video node or a guide."""
    return takes(linked, "vae") and any(map(_PICTURE.search, linked)) and "Context" not in class_of(node)


def stage_of(node: Node) -> str:
    """The part of a prompt's time that this node's belongs to."""
    name, linked = class_of(node).lower(), links_into(node)
    if "decode" in name:
        return "audio decode" if "audio" in name else "decode"
    if name == "splitreelencodeprompt":
        return "text encoder"
    if is_sampler(node, linked):
        return "sampling"
    if any(word in name for word in ("loader", "lora", "context", "launcher")):
        return "other"
    if "upscale" in name or "upsampl" in name:
        return "upscaler"
    if takes(linked, "clip"):
        return "text encoder"
    return "VAE encode" if is_encoder(node, linked) else "other"


def takes_conditioning(sampler: Node) -> bool:
    """One that does not is of a pack whose models are not ComfyUI's."""
    return takes(sampler["inputs"], "conditioning") or any(map(_BUNDLE.fullmatch, sampler["inputs"]))


def file_paths(loader: Node) -> list[str]:
    """As the loader names them. No loader takes more than a few."""
    values = (value for value in loader["inputs"].values() if isinstance(value, str))
    return [value for value in values if value.lower().endswith(_MODEL_FILES)][:4]


def file_names(loader: Node) -> list[str]:
    """Without their folders, whose names say nothing of the files."""
    return [re.split(r"[/\\]", path[-_LONGEST_NAME:])[-1] for path in file_paths(loader)]


def family_by_name(loader: Node) -> Signs | None:
    """None where the name does not tell."""
    if class_of(loader) == "SplitreelLoadPipeline":
        return PIPELINE
    names = file_names(loader)
    for family in families():
        if any(re.search(family.file_names, name, re.I) for name in names):
            return family
    return OTHER if any(map(_OTHER_MODELS.search, names)) else None


def family_of_text_encoder(loader: Node) -> Signs | None:
    """A fine-tune may have any name, but it reads its family's text encoder."""
    chosen = loader["inputs"].get("type")
    for family in families():
        if chosen in family.text_encoder_types or class_of(loader) in family.text_encoder_loaders:
            return family
    return OTHER if isinstance(chosen, str) or "ckpt_name" in loader["inputs"] else None


def is_stock_text_loader(loader: Node) -> bool:
    """Workers can build the text encoder of no other."""
    name = class_of(loader)
    return bool(_STOCK_TEXT_LOADERS.fullmatch(name)) or any(name in each.text_encoder_loaders for each in families())


def family_of_conditioning(node: Node) -> Signs | None:
    return next((family for family in families() if class_of(node).startswith(tuple(family.conditioning_nodes))), None)


def gives_own_type(loader: Node) -> bool:
    """Whether it is of a pack whose models are not ComfyUI's."""
    return any(part in class_of(loader) for family in families() for part in family.own_type_loaders)


def is_video_vae(loader: Node) -> bool:
    """Not an audio VAE, and not a tiny one for previews."""
    return not any(map(_NOT_FOR_VIDEO.search, file_names(loader))) or "ckpt_name" in loader["inputs"]
