// Registers the panel, the add-launcher command, its setting, and the nodes' summaries.

import { app } from "../../scripts/app.js";
import { addLauncher, ADD_LAUNCHER_LABEL } from "./add_launcher.js";
import { element } from "./dom.js";
import { Panel } from "./panel.js";
import { AUTO_SETTING, LAUNCHER, launchQueuedPrompts } from "./plan.js";
import { followRuns } from "./runs.js";
import { addSummary, showSummaries } from "./summary.js";
import { showTemplateLegibly } from "./view.js";

const ADD_LAUNCHER = "Splitreel.AddLauncher";

app.registerExtension({
  name: "Splitreel",
  commands: [{ id: ADD_LAUNCHER, label: ADD_LAUNCHER_LABEL, icon: "pi pi-plus", function: addLauncher }],
  settings: [AUTO_SETTING],
  menuCommands: [{ path: ["Edit"], commands: [ADD_LAUNCHER] }],

  getCanvasMenuItems: () => [
    { content: ADD_LAUNCHER_LABEL, callback: () => app.extensionManager.command.execute(ADD_LAUNCHER) },
  ],

  nodeCreated(node) {
    if (node.comfyClass === LAUNCHER || node.comfyClass === "SplitreelSetupCheck") addSummary(node);
  },

  afterConfigureGraph: showTemplateLegibly,

  setup() {
    document.head.append(element("link", { rel: "stylesheet", href: new URL("splitreel.css", import.meta.url) }));
    launchQueuedPrompts();
    followRuns(showSummaries);
    const panel = new Panel(() => app.extensionManager.command.execute(ADD_LAUNCHER));
    (app.extensionManager.sidebarTab ?? app.extensionManager).registerSidebarTab({
      id: "splitreel",
      type: "custom",
      icon: "pi pi-microchip",
      title: "Splitreel",
      label: "Splitreel",
      tooltip: "Splitreel workers",
      render: (container) => panel.show(container),
      destroy: () => panel.hide(),
    });
  },
});
