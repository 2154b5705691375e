// The text at the foot of a launcher or a set-up check that says how its last run went.

import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";
import { element } from "./dom.js";
import { nodeOf } from "./graphs.js";
import { tell } from "./plan.js";

const HEIGHT = 26;
const ROW_HEIGHT = 18;
const CHARACTER_WIDTH = 6.2;
const lines = new WeakMap();
const latest = new Map(); // by workflow, then by node id

// The element has no size while it is off screen, so rows are estimated.
function heightOf(line, node) {
  const rows = line.textContent.split("\n").map((text) => Math.ceil(text.length / charactersPerRow(node)));
  return HEIGHT + ROW_HEIGHT * (rows.reduce((total, count) => total + count, 0) - 1);
}

function charactersPerRow(node) {
  return Math.max(20, (node.size[0] - 24) / CHARACTER_WIDTH);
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
    const workflow = detail.workflow_id ?? app.rootGraph.id;
    latest.set(workflow, { ...latest.get(workflow), ...detail.nodes });
    if (workflow !== app.rootGraph.id) return; // another tab's run
    restoreSummaries();
    // A launcher that was added as the prompt was queued has no node to carry its notices.
    const homeless = Object.entries(detail.nodes).filter(([id]) => !lines.has(nodeOf(app.rootGraph, id)));
    for (const notice of new Set(homeless.flatMap(([, text]) => text.split("\n").slice(0, -1)))) tell("warn", notice);
  });
}

/** A switch of tabs builds every node anew. */
export function restoreSummaries() {
  for (const [id, text] of Object.entries(latest.get(app.rootGraph.id) ?? {})) {
    const node = nodeOf(app.rootGraph, id);
    const line = lines.get(node);
    if (!line) continue;
    line.textContent = line.title = text;
    line.removeAttribute("data-empty");
    line.toggleAttribute("data-notice", text.includes("\n") || text.length > charactersPerRow(node));
    node.setSize([node.size[0], Math.max(node.size[1], node.computeSize()[1])]);
  }
}
