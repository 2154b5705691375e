"""What ComfyUI loads."""

from __future__ import annotations

from comfy_api.latest import ComfyExtension, io
from server import PromptServer

from . import comfy_host, routes
from .launcher import SplitreelLauncher
from .queueing import on_queued


class Splitreel(ComfyExtension):
    async def on_load(self) -> None:
        comfy_host.install()
        routes.install()
        PromptServer.instance.add_on_prompt_handler(on_queued)

    async def get_node_list(self) -> list[type[io.ComfyNode]]:
        from .pipeline_nodes import NODES

        return [SplitreelLauncher, *NODES]
