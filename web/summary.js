// The line at the foot of a launcher that says how its last run went.

import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";
import { element } from "./dom.js";
import { nodeOf } from "./graphs.js";

const HEIGHT = 26;
const ROW_HEIGHT = 18;
const CHARACTER_WIDTH = 6.2;
const lines = new WeakMap();

// Notices stand on lines of their own, and wrap. The element has no size while it is off screen, so rows are estimated.
function heightOf(line, node) {
  const perRow = Math.max(20, (node.size[0] - 24) / CHARACTER_WIDTH);
  const notices = line.textContent.split("\n").slice(0, -1);
  return HEIGHT + ROW_HEIGHT * notices.reduce((rows, text) => rows + Math.ceil(text.length / perRow), 0);
}

export function addSummary(node) {
  const line = element("div", { class: "splitreel-summary", "data-empty": "" }, "Not run yet");
  const widget = node.addDOMWidget("summary", "splitreelSummary", line, {
    serialize: false, // keeps it out of the prompt
    hideInPanel: true,
    margin: 4,
    getMinHeight: () => heightOf(line, node),
    getMaxHeight: () => heightOf(line, node),
  });
  widget.serialize = false; // keeps it out of the saved workflow
  lines.set(node, line);
  node.setSize([Math.max(node.size[0], 340), node.computeSize()[1]]);
}

export function listenForSummaries() {
  api.addEventListener("splitreel.summary", ({ detail }) => {
    if (detail.workflow_id && detail.workflow_id !== app.rootGraph.id) return; // another tab's run
    for (const [id, text] of Object.entries(detail.nodes)) {
      const node = nodeOf(app.rootGraph, id);
      const line = lines.get(node);
      if (!line) continue;
      line.textContent = line.title = text;
      line.removeAttribute("data-empty");
      line.toggleAttribute("data-notice", text.includes("\n"));
      node.setSize([node.size[0], Math.max(node.size[1], node.computeSize()[1])]);
    }
  });
}
