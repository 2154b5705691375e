"""Putting a pipeline that the user loaded with diffusers on the workers."""

from __future__ import annotations

import weakref
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import diffusers
import huggingface_hub
import torch

from ...parallel.files import FileRef, file_ref
from ...workers.caller import executors
from ...workers.caller.config import ParallelConfig
from ...workers.worker.context import WorkerContext
from ..guard import find_changes
from ..pipeline import Lora
from .decode import decode_on_workers
from .folder import build_empty, map_tensors
from .lora import apply_loras
from .lora_names import parts_changed_by
from .transformer import RemoteTransformer

# Of each tensor, so many values at each end are compared with the file: reading it all would take minutes.
_COMPARED = 256
_PARTS = ("transformer", "connectors")
_adapted: weakref.WeakSet[torch.nn.Module] = weakref.WeakSet()  # connectors whose LoRAs are ours


def attach(pipe: Any, parallel_config: ParallelConfig, loras: Sequence[Lora], undo: ExitStack) -> None:
    """Change `pipe` in place, until `undo` closes."""
    transformer = getattr(pipe, "transformer", None)
    decoders = [model for name in ("vae", "diffusion_decoder") if (model := getattr(pipe, name, None)) is not None]
    kinds = (diffusers.LTXVideoTransformer3DModel, diffusers.LTX2VideoTransformer3DModel, RemoteTransformer)
    if not (isinstance(transformer, kinds) or (transformer is None and decoders)):
        raise ValueError(
            f"{type(pipe).__name__} is not an LTX pipeline. Give one of diffusers' LTX or LTX-2 pipelines."
        )
    changed = {part: [lora for lora in loras if part in parts_changed_by(Path(lora.file["path"]))] for part in _PARTS}
    for part, some in changed.items():
        if some and getattr(pipe, part, None) is None:
            raise ValueError(f"{some[0].file['name']} changes the {part}, which this pipeline lacks. Leave it out.")
    if changed["connectors"] and getattr(pipe.connectors, "peft_config", None) and pipe.connectors not in _adapted:
        raise ValueError("The connectors have LoRAs loaded. Give them as workers.put(pipe, loras={file: 1.0}) instead.")

    if transformer is not None and not isinstance(transformer, RemoteTransformer):
        handle = RemoteTransformer(parallel_config, _files_of(transformer), transformer.dtype).to(transformer.device)
        pipe.transformer = handle
        undo.callback(setattr, pipe, "transformer", transformer.to("cpu"))
        if (text_encoder := getattr(pipe, "text_encoder", None)) is not None:
            undo.enter_context(text_encoder.register_forward_pre_hook(_make_room))
    if transformer is not None:
        if pipe.transformer.handle.parallel_config != parallel_config:
            raise ValueError("This pipeline is already on other workers. Leave their `with` block first.")
        pipe.transformer.loras = changed["transformer"]
    if (connectors := getattr(pipe, "connectors", None)) is not None:
        _adapt_connectors(connectors, changed["connectors"], undo)
    for model in decoders:
        if not hasattr(getattr(vars(model).get("decode"), "__self__", None), "close"):  # pipelines may share a VAE
            undo.callback(decode_on_workers(model, parallel_config).close)


def _adapt_connectors(connectors: Any, loras: Sequence[Lora], undo: ExitStack) -> None:
    """The connectors run once per prompt, so they stay in the caller."""
    if connectors in _adapted:
        _adapted.remove(connectors)
        connectors.unload_lora()
    if loras:
        _adapted.add(connectors)
        undo.callback(_adapt_connectors, connectors, (), undo)
        apply_loras(WorkerContext.alone(), connectors, "connectors", [(lora.file, lora.strength) for lora in loras])
        for name, weight in connectors.named_parameters():
            if ".lora_" in name:  # off the file, and like the layer's own
                own = connectors.get_submodule(name.partition(".lora_")[0]).base_layer.weight
                weight.data = weight.data.to("cpu" if own.is_meta else own.device, own.dtype, copy=True)


def _make_room(encoder: torch.nn.Module, _arguments: Any) -> None:
    """Have the workers make room for an offloaded text encoder that is about to come to their GPU."""
    device = getattr(getattr(encoder, "_hf_hook", None), "execution_device", None)
    if device is not None and torch.device(device).type == "cuda" and next(encoder.parameters()).is_cpu:
        executors.free_gpu(
            torch.device(device).index or 0, int(1.25 * sum(weight.nbytes for weight in encoder.parameters()))
        )


def _files_of(transformer: Any) -> FileRef:
    """The folder that holds this very transformer. A change made in memory would be lost, so it is refused."""
    if getattr(transformer, "peft_config", None):
        raise ValueError("The transformer has LoRAs loaded. Give them as workers.put(pipe, loras={file: 1.0}) instead.")
    if any(hasattr(module, "_hf_hook") or _has_hooks(module) for module in transformer.modules()):
        raise ValueError(
            "The transformer has offloading, caching or casting hooks, which the workers would not run. "
            "Call workers.put first and enable offloading afterwards; for memory, set weights to shard or stream."
        )
    for change in find_changes(transformer, "transformer", ("torch", "diffusers")):
        raise ValueError(f"The pipeline has {change}, which the workers would not run. Remove it.")
    for part in _candidates(str(transformer.config.get("_name_or_path", ""))):
        with suppress(ValueError):
            if _holds(part, transformer):
                snapshot = part.parent.parent.name == "snapshots"  # <cache>/models--owner--name/snapshots/<commit>/
                model_name = part.parents[2].name.rpartition("--")[2] if snapshot else part.parent.name
                return file_ref(part, f"diffusers/{model_name}/{part.name}")
    raise ValueError(
        "Workers read the transformer from safetensors files, but this one was not loaded from a folder of them, is "
        "quantised, or has been changed since. Call save_pretrained on it, and load it from there."
    )


def _has_hooks(module: torch.nn.Module) -> bool:
    return bool(getattr(getattr(module, "_diffusers_hook", None), "hooks", None))


def _candidates(origin: str) -> Iterator[Path]:
    """The folders that a model may have come from. diffusers records its `origin`, but not a `subfolder` in it."""
    if not origin:
        return
    roots = [Path(origin).absolute()]
    if not roots[0].is_dir():
        cached = Path(huggingface_hub.constants.HF_HUB_CACHE, f"models--{origin.replace('/', '--')}", "snapshots")
        roots = sorted(cached.glob("*"))
    for root in roots:
        yield from (config.parent for config in [*root.glob("config.json"), *sorted(root.glob("*/config.json"))])


def _holds(part: Path, transformer: Any) -> bool:
    saved, live = map_tensors(part), transformer.state_dict()
    if saved.keys() != live.keys() or _settings(build_empty(part, num_layers=0)) != _settings(transformer):
        return False
    return all(_same(saved[name], tensor) for name, tensor in live.items())


def _same(saved: torch.Tensor, live: torch.Tensor) -> bool:
    if saved.shape != live.shape:
        return False
    if live.is_inference() or live._version == 0:  # nothing is known to have written to it
        saved, live = _ends(saved), _ends(live)
    return torch.equal(saved.to(live.dtype), live.cpu())


def _settings(model: Any) -> dict[str, Any]:
    config = model.config.items()
    return {name: list(value) if isinstance(value, tuple) else value for name, value in config if name[0] != "_"}


def _ends(tensor: torch.Tensor) -> torch.Tensor:
    return torch.cat([tensor.flatten()[:_COMPARED], tensor.flatten()[-_COMPARED:]])
