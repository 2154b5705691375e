"""What ComfyUI loads."""

from __future__ import annotations

from comfy_api.latest import ComfyExtension, io
from server import PromptServer

from ..comfyui.caller import model_management
from ..comfyui.caller.queueing import on_queued
from . import routes
from .launcher import SplitreelLauncher


class Splitreel(ComfyExtension):
    async def on_load(self) -> None:
        model_management.install()
        routes.install()
        PromptServer.instance.add_on_prompt_handler(on_queued)

    async def get_node_list(self) -> list[type[io.ComfyNode]]:
        from .pipeline_nodes import NODES

        return [SplitreelLauncher, *NODES]
