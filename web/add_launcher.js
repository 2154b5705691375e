// The command that wires launchers in. The server says where they go; this file only applies its answer.

import { app } from "../../scripts/app.js";
import { counted } from "./dom.js";
import { allNodes, linksFrom, nodeOf, placeBeside, splice } from "./graphs.js";
import { askPlan, LAUNCHER, tell } from "./plan.js";

export const ADD_LAUNCHER_LABEL = "Splitreel: add launcher to this graph";

const ACTIVE = 0;

export async function addLauncher() {
  const launchers = allNodes(app.rootGraph).filter(({ node }) => node.comfyClass === LAUNCHER);
  const prompt = await promptWith(launchers.map(({ node }) => node));
  const fixed = launchers.filter(({ id, node }) => isFedIndirectly(node, prompt[id])).map(({ id }) => id);
  const plan = await askPlan(prompt, fixed);
  if (!plan) return;

  let added, mended;
  app.canvas.emitBeforeChange();
  try {
    ({ added, mended } = apply(plan));
  } finally {
    app.canvas.emitAfterChange();
  }
  app.canvas.selectItems([...added, ...mended].filter(({ graph }) => graph === app.canvas.graph));
  app.canvas.setDirty(true, true);

  const warnings = plan.findings.filter(({ verdict }) => verdict !== "launched");
  for (const { text } of warnings) tell("warn", text);
  if (added.length) tell("success", `Added ${counted(added.length, "launcher")}${whereAre(added)}.`);
  if (mended.length) tell("success", `Mended ${counted(mended.length, "launcher")}${whereAre(mended)}.`);
  if (plan.reset.length) tell("info", "Its devices were not this machine's, and are now auto.");
  if (added.length || mended.length || warnings.length) return;
  if (plan.findings.length) tell("info", "All sampling and decoding in this graph has its launcher already.");
  else tell("info", `No ${plan.families} model is in use in this graph. Muted and bypassed nodes do not count.`);
}

/** The prompt as it would be with these nodes neither muted nor bypassed. */
async function promptWith(nodes) {
  const modes = new Map(nodes.map((node) => [node, node.mode]));
  try {
    for (const node of nodes) node.mode = ACTIVE;
    return (await app.graphToPrompt()).output;
  } finally {
    for (const [node, mode] of modes) node.mode = mode;
  }
}

/** Through a Set and Get pair, a reroute node or a subgraph's edge, none of which the prompt shows. */
function isFedIndirectly(launcher, inPrompt) {
  return launcher.inputs.some(({ name }, slot) => {
    const source = inPrompt?.inputs[name];
    return Array.isArray(source) && launcher.getInputNode(slot) !== nodeOf(app.rootGraph, source[0]);
  });
}

function apply({ added, splices, in_use: inUse, reset }) {
  const made = new Map();
  const launcherOf = (id) => made.get(id) ?? nodeOf(app.rootGraph, id);
  const isLauncher = (node) => node?.comfyClass === LAUNCHER;
  const [mended, done] = [new Set(), new Map()];
  for (const { source: [sourceId, sourceSlot], launcher: id, slot } of splices) {
    const source = nodeOf(app.rootGraph, sourceId);
    // A subgraph that is used twice has its loader in the prompt twice.
    const output = source.outputs[sourceSlot];
    if (done.has(output)) {
      made.set(id, done.get(output));
      continue;
    }
    if (id in added && !made.has(id)) made.set(id, create(added[id], source));
    if (!(id in added)) mended.add(launcherOf(id));
    const links = linksFrom(source, sourceSlot).filter((link) => !isLauncher(source.graph.getNodeById(link.target_id)));
    splice(source, sourceSlot, links, launcherOf(id), slot);
    done.set(output, launcherOf(id));
  }
  for (const launcher of inUse.map(launcherOf).filter(({ mode }) => mode !== ACTIVE)) {
    launcher.mode = ACTIVE;
    mended.add(launcher);
  }
  for (const launcher of reset.map(launcherOf)) {
    setWidgets(launcher, { devices: "auto" });
    mended.add(launcher);
  }
  const fresh = new Set(Object.keys(added).map(launcherOf));
  return { added: [...fresh], mended: [...mended].filter((launcher) => !fresh.has(launcher)) };
}

function create(settings, beside) {
  const launcher = LiteGraph.createNode(LAUNCHER);
  beside.graph.add(launcher);
  setWidgets(launcher, settings);
  placeBeside(launcher, beside);
  return launcher;
}

function setWidgets(node, values) {
  for (const widget of node.widgets.filter(({ name }) => name in values)) widget.value = values[widget.name];
}

function whereAre(launchers) {
  const subgraphs = new Set(launchers.map(({ graph }) => graph).filter((graph) => graph !== app.rootGraph));
  return subgraphs.size ? ` inside ${[...subgraphs].map(({ name }) => `“${name}”`).join(" and ")}` : "";
}
