// The line at the foot of a launcher that says how its last run went.

import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";
import { element } from "./dom.js";
import { nodeOf } from "./graphs.js";

const HEIGHT = 26;
const lines = new WeakMap();

export function addSummary(node) {
  const line = element("div", { class: "splitreel-summary", "data-empty": "" }, "Not run yet");
  const widget = node.addDOMWidget("summary", "splitreelSummary", line, {
    serialize: false, // keeps it out of the prompt
    hideInPanel: true,
    margin: 4,
    getMinHeight: () => HEIGHT,
    getMaxHeight: () => HEIGHT,
  });
  widget.serialize = false; // keeps it out of the saved workflow
  lines.set(node, line);
  node.setSize([Math.max(node.size[0], 340), node.computeSize()[1]]);
}

export function listenForSummaries() {
  api.addEventListener("splitreel.summary", ({ detail }) => {
    if (detail.workflow_id && detail.workflow_id !== app.rootGraph.id) return; // another tab's run
    for (const [id, text] of Object.entries(detail.nodes)) {
      const line = lines.get(nodeOf(app.rootGraph, id));
      if (!line) continue;
      line.textContent = line.title = text;
      line.removeAttribute("data-empty");
    }
  });
}
