"""What ComfyUI loads."""

from __future__ import annotations

from comfy_api.latest import ComfyExtension, io

from . import comfy_host, routes
from .launcher import SplitreelLauncher


class Splitreel(ComfyExtension):
    async def on_load(self) -> None:
        comfy_host.install()
        routes.install()

    async def get_node_list(self) -> list[type[io.ComfyNode]]:
        from .pipeline_nodes import NODES

        return [SplitreelLauncher, *NODES]
