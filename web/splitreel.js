// Registers the panel, the add-launcher command and the launcher's summary.

import { app } from "../../scripts/app.js";
import { addLauncher, ADD_LAUNCHER_LABEL } from "./add_launcher.js";
import { element } from "./dom.js";
import { LAUNCHER } from "./launch_plan.js";
import { Panel } from "./panel.js";
import { addSummary, listenForSummaries } from "./summary.js";

const ADD_LAUNCHER = "Splitreel.AddLauncher";

app.registerExtension({
  name: "Splitreel",
  commands: [{ id: ADD_LAUNCHER, label: ADD_LAUNCHER_LABEL, icon: "pi pi-plus", function: addLauncher }],
  menuCommands: [{ path: ["Edit"], commands: [ADD_LAUNCHER] }],

  getCanvasMenuItems: () => [
    { content: ADD_LAUNCHER_LABEL, callback: () => app.extensionManager.command.execute(ADD_LAUNCHER) },
  ],

  nodeCreated(node) {
    if (node.comfyClass === LAUNCHER) addSummary(node);
  },

  setup() {
    document.head.append(element("link", { rel: "stylesheet", href: new URL("splitreel.css", import.meta.url) }));
    listenForSummaries();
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
