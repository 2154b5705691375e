"""The launcher node."""

from __future__ import annotations

from typing import Any

from comfy_api.latest import io

from ..comfyui.caller.fallback import FALLBACK_MODES, Fallback
from ..comfyui.caller.queueing import launcher_faults
from ..comfyui.caller.summary import watch_prompts
from ..comfyui.shared.installation import interface_changed
from ..parallel.attention.chooser import KERNEL_NAMES
from ..parallel.layout import LAYOUT_NAMES
from ..parallel.weights.budget import WEIGHT_MODES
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
            description="Runs an LTX or Wan model, or a Splitreel pipeline, on all your GPUs, for the same video.",
            search_aliases=[
                "multi gpu",
                "multigpu",
                "parallel",
                "sequence parallel",
                "distributed",
                "workers",
                "ltx",
                "wan",
            ],
            inputs=[
                io.MatchType.Input(
                    "model", model, optional=True, tooltip="An LTX or Wan model, or a Splitreel pipeline."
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
            ],
            outputs=[
                io.MatchType.Output(model, display_name="model", tooltip="Use it wherever the loader's model went."),
                io.Vae.Output(display_name="vae", tooltip="Use it wherever the loader's video VAE went."),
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
    ) -> io.NodeOutput:
        parallel_config = ParallelConfig(devices, weights, layout, kernel)
        watch_prompts()
        try:
            from ..comfyui.caller.model_proxy import RemotePatcher, launch_model
            from ..comfyui.caller.vae_proxy import launch_vae
        except (ImportError, AttributeError) as error:  # imported late, so that the node exists to say so
            raise interface_changed(str(error)) from error
        policy = Fallback(fallback, cls.hidden.unique_id)
        if model is None or hasattr(model, "on"):
            launched = model and model.on(parallel_config)
        else:
            launched = launch_model(model, parallel_config, policy)
        if isinstance(launched, RemotePatcher):
            launched.link.load_ahead(launched)
        return io.NodeOutput(launched, None if vae is None else launch_vae(vae, parallel_config, policy))
