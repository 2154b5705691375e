"""Decoding the sound in ComfyUI's process while the workers decode the video.

ComfyUI runs one node at a time. Where both decodes are ready, the video's goes first. Its thread, which would only wait
for the workers, decodes the sound, and the audio node then finds that done. No second thread touches a model.
"""

from __future__ import annotations

import functools
import logging
import sys
from dataclasses import dataclass
from typing import Any

import comfy.model_management as mm
import comfy.sd
import torch
from comfy_execution.graph import ExecutionList

from ...parallel import memory
from .one_pass import is_audio_vae

logger = logging.getLogger("splitreel")


@dataclass
class _Sound:
    node_id: str
    vae: comfy.sd.VAE
    latent: torch.Tensor
    waveform: torch.Tensor | None = None


_pending: list[_Sound] = []  # at most one, from the video's node until the next node


def install() -> None:
    """ComfyUI has no hook for the order of nodes, so the method that picks the next one is wrapped."""
    pick = ExecutionList.ux_friendly_pick_node

    @functools.wraps(pick)
    def pick_video_first(order: ExecutionList, ready: list[str]) -> Any:
        picked = pick(order, ready)
        try:
            return _next_node(order, ready, picked)
        except Exception:
            logger.exception("Splitreel could not overlap the audio decode, which runs in its turn")
            return picked

    ExecutionList.ux_friendly_pick_node = pick_video_first


def meanwhile(workers_need: int) -> None:
    """While the workers run a call, for which they may take so many bytes of each card. Never raises."""
    if not _pending or (sound := _pending[0]).waveform is not None:
        return
    vae = sound.vae
    try:
        needed = vae.memory_used_decode(sound.latent.shape, vae.vae_dtype) + vae.model_size()
        # Short of memory, ComfyUI would decode in tiles, which sounds different.
        if memory.free_bytes(vae.device) - memory.reserve_bytes(vae.device) >= needed + workers_need:
            sound.waveform = vae.decode(sound.latent)
    except mm.InterruptProcessingException:
        mm.interrupt_current_processing()  # again, for the wait that follows
    except Exception as error:  # the audio node will meet it too, and be the one to report it
        logger.debug("Splitreel could not decode the sound ahead: %r", error)


def _next_node(order: ExecutionList, ready: list[str], picked: str) -> str:
    sounds = (sound for node_id in ready if (sound := _sound_of(order, node_id)))
    if _pending:
        done = _pending.pop()
        if done.waveform is not None and any(each.vae is done.vae and each.node_id == done.node_id for each in sounds):
            _answer_once(done.vae, done.latent, done.waveform)
            return done.node_id
        return picked
    video = next((node_id for node_id in [picked, *ready] if _decodes_on_workers(order, node_id)), None)
    if video is None or (sound := next(sounds, None)) is None or picked not in (video, sound.node_id):
        return picked
    _pending.append(sound)
    return video


def _answer_once(vae: comfy.sd.VAE, latent: torch.Tensor, waveform: torch.Tensor) -> None:
    def decode(samples: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        del vae.decode
        return (
            waveform if not (args or kwargs) and torch.equal(samples, latent) else vae.decode(samples, *args, **kwargs)
        )

    vae.decode = decode


def _decodes_on_workers(order: ExecutionList, node_id: str) -> bool:
    inputs = _inputs_of(order, node_id, gives="IMAGE")
    return "samples" in inputs and any(type(value).__name__ == "LaunchedVAE" for value in inputs.values())


def _sound_of(order: ExecutionList, node_id: str) -> _Sound | None:
    """For a node that takes a latent and a stock audio VAE, and nothing else."""
    inputs = _inputs_of(order, node_id, gives="AUDIO")
    if len(inputs) != 2 or not isinstance(samples := inputs.pop("samples", None), dict):
        return None
    (vae,), latent = inputs.values(), samples["samples"]
    if type(vae) is not comfy.sd.VAE or not is_audio_vae(vae.first_stage_model) or "decode" in vars(vae):
        return None
    return _Sound(node_id, vae, latent.unbind()[-1] if latent.is_nested else latent)


def _inputs_of(order: ExecutionList, node_id: str, gives: str) -> dict[str, Any]:
    """The values that a ready node will get, or none unless its one output is of that type."""
    node = order.dynprompt.get_node(node_id)
    if list(sys.modules["nodes"].NODE_CLASS_MAPPINGS[node["class_type"]].RETURN_TYPES) != [gives]:
        return {}

    def value_of(given: Any) -> Any:
        cached = order.get_cache(given[0], node_id) if isinstance(given, list) and len(given) == 2 else None
        return next(iter(cached.outputs[given[1]]), None) if cached else given

    return {name: value_of(given) for name, given in node["inputs"].items()}
