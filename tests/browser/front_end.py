"""ComfyUI's real front end in Chromium, which can reach nothing but the test server."""

import re
import shutil
from contextlib import contextmanager

from playwright.sync_api import expect, sync_playwright

NO_CHROMIUM = "no Chromium on PATH: install it, for example with `apt-get install chromium`"
PACK_NAME = "ComfyUI-Splitreel"
_FLAGS = ["--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--disable-gpu"]
_SETTINGS = {
    "Comfy.TutorialCompleted": True,
    "Comfy.Minimap.Visible": False,
    "Comfy.Workflow.Persist": False,
    "Comfy.Window.UnloadConfirmation": False,
}


def find_chromium():
    return shutil.which("chromium") or shutil.which("chromium-browser")


@contextmanager
def open_front_end(server, width=1440, height=900, scale=1):
    server.post("/settings", _SETTINGS)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=find_chromium(), args=_FLAGS)
        try:
            size = {"width": width, "height": height}
            context = browser.new_context(viewport=size, device_scale_factor=scale, reduced_motion="reduce")
            context.set_default_timeout(60_000)
            expect.set_options(timeout=40_000)
            context.route(re.compile(f"^(?!{re.escape(server.url)}/)"), lambda route: route.abort())
            front_end = FrontEnd(context.new_page(), server)
            front_end.load()
            yield front_end
        finally:
            browser.close()


class FrontEnd:
    def __init__(self, page, server):
        self.page, self.server = page, server
        self.errors = []  # ours only: a stock front end logs some of its own when it is offline
        page.on("console", self._on_console)
        page.on("pageerror", lambda error: self._keep(f"{error.message} {error.stack}"))

    def load(self):
        self.page.goto(self.server.url)
        self.page.wait_for_function("() => window.app?.extensionManager?.workflow?.activeWorkflow")
        self.page.locator("#splash-loader").wait_for(state="hidden")

    def open(self, workflow, name="test"):
        """In a tab of its own. The others are closed, since each one slows the page."""
        self.page.evaluate(
            """async ([workflow, name]) => {
                const store = app.extensionManager.workflow;
                await app.loadGraphData(workflow, true, true, name);
                for (const other of [...store.openWorkflows])
                    if (other.path !== store.activeWorkflow.path) await store.closeWorkflow(other);
            }""",
            [workflow, name],
        )

    def prompt(self):
        return self.page.evaluate("async () => (await app.graphToPrompt()).output")

    def command(self, name):
        self.page.evaluate("name => app.extensionManager.command.execute(name)", name)

    def setting(self, name, value):
        self.page.evaluate("([name, value]) => app.extensionManager.setting.set(name, value)", [name, value])

    def set_widgets(self, node_type, **values):
        self.page.evaluate(
            """([type, values]) => {
                const nodes = app.rootGraph.findNodesByType(type);
                if (!nodes.length) throw new Error(`no ${type} among ${app.rootGraph.nodes.map((node) => node.type)}`);
                for (const node of nodes)
                    for (const [name, value] of Object.entries(values))
                        node.widgets.find((widget) => widget.name === name).value = value;
            }""",
            [node_type, values],
        )

    def close_toasts(self):
        self.page.evaluate("() => app.extensionManager.toast.removeAll()")

    def show_panel(self):
        panel = self.page.locator(".splitreel-panel")
        if not panel.is_visible():
            self.page.get_by_role("button", name="Splitreel workers").click()
        panel.wait_for()
        return panel

    def _on_console(self, message):
        if message.type in ("error", "warning"):
            self._keep(f"{message.text} {message.location['url']}")

    def _keep(self, text):
        # ComfyUI logs a refused prompt with its stack, which passes through our code.
        if "splitreel" in text.lower() and not text.startswith("PromptExecutionError"):
            self.errors.append(text)
