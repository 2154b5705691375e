"""The launcher node."""

from __future__ import annotations

from typing import Any

import comfy.sd
from comfy.model_patcher import ModelPatcher
from comfy_api.latest import io

from ..comfyui.caller.culprits import Cause
from ..comfyui.caller.fallback import FALLBACK_MODES, Fallback
from ..comfyui.caller.queueing import launcher_faults
from ..comfyui.caller.summary import watch_prompts
from ..comfyui.shared.installation import interface_changed
from ..models.pipeline import Pipeline
from ..parallel.attention.chooser import KERNEL_NAMES
from ..parallel.layout import LAYOUT_NAMES
from ..parallel.weights.budget import WEIGHT_MODES
from ..prompts.signs import families, family_names
from ..workers.caller.config import ParallelConfig

_PIPELINE = io.Custom("SPLITREEL_PIPELINE")


class SplitreelLauncher(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        model = io.MatchType.Template("model", [io.Model, _PIPELINE])

        def choice(name: str, options: tuple[str, ...], tooltip: str) -> io.Combo.Input:
            return io.Combo.Input(name, list(options), default="auto", optional=True, tooltip=tooltip)

        return io.Schema(
            node_id="SplitreelLauncher",
            display_name="Splitreel Launcher",
            category="Splitreel",
            description=f"Runs {family_names()}, or a Splitreel pipeline, on all your GPUs, for the same video.",
            search_aliases=[
                "multi gpu",
                "multigpu",
                "parallel",
                "sequence parallel",
                "distributed",
                "workers",
                *(family.name.lower() for family in families()),
            ],
            inputs=[
                io.MatchType.Input(
                    "model", model, optional=True, tooltip=f"A model of {family_names()}, or a Splitreel pipeline."
                ),
                io.String.Input(
                    "devices",
                    default="auto",
                    optional=True,
                    tooltip='"auto" for all GPUs, a list such as "0,2", "cpu:N" for N CPU workers, or "cluster:NAME".',
                ),
                io.Vae.Input("vae", optional=True, tooltip="The video VAE, to decode on the workers too."),
                choice(
                    "weights",
                    WEIGHT_MODES,
                    "auto keeps on each GPU what fits, and fetches the rest. replicate: likewise, but never from "
                    "another GPU. shard: each holds a part. stream: the model stays in host memory.",
                ),
                choice(
                    "layout",
                    LAYOUT_NAMES,
                    "How the workers divide each step. auto chooses from the video's size and the measured link.",
                ),
                choice("kernel", KERNEL_NAMES, "The attention kernel. auto follows ComfyUI's choice where it can."),
                io.Combo.Input(
                    "fallback",
                    list(FALLBACK_MODES),
                    default="unsplit",
                    optional=True,
                    tooltip="For what cannot be split, such as another pack's patch. unsplit: run it on one device, "
                    "and say why. error: stop.",
                ),
                io.Clip.Input(
                    "clip", optional=True, tooltip="The text encoder, to run it without pushing the model off a GPU."
                ),
            ],
            outputs=[
                io.MatchType.Output(model, display_name="model", tooltip="Use it wherever the loader's model went."),
                io.Vae.Output(display_name="vae", tooltip="Use it wherever the loader's video VAE went."),
                io.Clip.Output(display_name="clip", tooltip="Use it wherever the loader's text encoder went."),
            ],
            hidden=[io.Hidden.unique_id],
        )

    @classmethod
    def validate_inputs(cls, devices: str | None = None) -> bool | str:
        return " ".join(launcher_faults(cls.hidden.unique_id, devices)) or True

    @classmethod
    def fingerprint_inputs(cls, devices: str | None = None, **_: Any) -> str:
        """An edited cluster file changes what the same text means."""
        try:
            return repr(ParallelConfig(devices or "auto").device_set())
        except ValueError as error:
            return str(error)

    @classmethod
    def execute(
        cls,
        model: Any = None,
        vae: Any = None,
        devices: str = "auto",
        weights: str = "auto",
        layout: str = "auto",
        kernel: str = "auto",
        fallback: str = "unsplit",
        clip: Any = None,
    ) -> io.NodeOutput:
        parallel_config = ParallelConfig(devices, weights, layout, kernel)
        watch_prompts()
        try:
            from ..comfyui.caller.clip_proxy import launch_clip
            from ..comfyui.caller.model_proxy import RemotePatcher, launch_model
            from ..comfyui.caller.vae_proxy import launch_vae
        except (ImportError, AttributeError) as error:  # imported late, so that the node exists to say so
            raise interface_changed(str(error)) from error
        policy = Fallback(fallback, cls.hidden.unique_id)
        # The automatic setting may put a launcher behind a pack that has its own types under ComfyUI's names.
        if isinstance(model, Pipeline):
            model = model.on(parallel_config)
        elif isinstance(model, ModelPatcher):
            model = launch_model(model, parallel_config, policy)
        elif model is not None:
            what = f"a {type(model).__name__}, which is its pack's own type of model"
            policy.report("Sampling", [Cause(what, fix="Load it with ComfyUI's own loaders", loader_of="model")])
        if isinstance(model, RemotePatcher):
            model.dispatcher.load_ahead(model)
        if isinstance(vae, comfy.sd.VAE) and vae.first_stage_model is not None:
            vae = launch_vae(vae, parallel_config, policy)
        if clip is not None:
            clip = launch_clip(clip, parallel_config, policy)
        return io.NodeOutput(model, vae, clip)
