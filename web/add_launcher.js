// The command that wires launchers in. The server says where they go; this file only applies its answer.

import { app } from "../../scripts/app.js";
import { counted } from "./dom.js";
import { allNodes, linksFrom, placeBeside, replaceSetting, splice } from "./graphs.js";
import { askPlan, LAUNCHER, tell } from "./plan.js";
import { reveal } from "./view.js";

export const ADD_LAUNCHER_LABEL = "Splitreel: add launcher to this graph";

const ACTIVE = 0;

let underWay = null;

/** A second call while the server is being asked, as from a double click, joins the first. */
export function addLauncher() {
  underWay ??= planAndApply().finally(() => (underWay = null));
  return underWay;
}

async function planAndApply() {
  const nodes = new Map(allNodes(app.rootGraph).map((each) => [each.id, each]));
  const launchers = [...nodes.values()].filter(({ node }) => node.comfyClass === LAUNCHER);
  const prompt = await promptWith(launchers.map(({ node }) => node));
  const fixed = launchers.filter(({ id, node }) => isFedIndirectly(node, prompt[id], nodes)).map(({ id }) => id);
  const plan = await askPlan({ prompt, fixed });
  if (!plan) return;
  if (allNodes(app.rootGraph).some(({ id, node }) => nodes.get(id)?.node !== node)) {
    tell("warn", "The graph changed while its launchers were planned. Choose the command again.");
    return;
  }

  let added, mended;
  app.canvas.emitBeforeChange();
  try {
    ({ added, mended } = apply(plan, nodes));
  } finally {
    app.canvas.emitAfterChange();
  }
  const inView = [...added, ...mended].filter(({ graph }) => graph === app.canvas.graph);
  app.canvas.selectItems(inView);
  inView.toReversed().forEach(reveal);
  app.canvas.setDirty(true, true);

  const warnings = plan.findings.filter(({ verdict }) => verdict !== "launched");
  for (const { text } of warnings) tell("warn", text);
  if (added.length) tell("success", `Added ${counted(added.length, "launcher")}${whereAre(added)}.`);
  if (mended.length) tell("success", `Mended ${counted(mended.length, "launcher")}${whereAre(mended)}.`);
  for (const { name, value } of plan.reset)
    tell("info", `This machine cannot use ${name} “${value}”, so it is now auto.`);
  if (added.length || mended.length || warnings.length) return;
  if (plan.findings.length) tell("info", "All work in this graph has its launcher already.");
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
function isFedIndirectly(launcher, inPrompt, nodes) {
  return launcher.inputs.some(({ name, widget }, slot) => {
    const source = inPrompt?.inputs[name];
    return !widget && Array.isArray(source) && launcher.getInputNode(slot) !== nodes.get(source[0]).node;
  });
}

function apply({ added, splices, in_use: inUse, reset, prompt }, nodes) {
  const made = new Map();
  const launcherOf = (id) => made.get(id) ?? nodes.get(id).node;
  const isLauncher = (node) => node?.comfyClass === LAUNCHER;
  const [mended, done] = [new Set(), new Map()];
  for (const { source: [sourceId, sourceSlot], launcher: id, slot, socket } of splices) {
    const source = nodes.get(sourceId).node;
    // A subgraph that is used twice has its loader in the prompt twice.
    const output = source.outputs[sourceSlot];
    if (done.has(output)) {
      made.set(id, done.get(output));
      continue;
    }
    if (id in added && !made.has(id)) made.set(id, create(added[id], prompt[id]._meta.title, source));
    if (!(id in added)) mended.add(launcherOf(id));
    const links = linksFrom(source, sourceSlot).filter((link) => !isLauncher(source.graph.getNodeById(link.target_id)));
    splice(source, sourceSlot, links, launcherOf(id), socket, slot);
    done.set(output, launcherOf(id));
  }
  for (const launcher of inUse.map(launcherOf).filter(({ mode }) => mode !== ACTIVE)) {
    launcher.mode = ACTIVE;
    mended.add(launcher);
  }
  for (const { launcher, name, value } of reset) {
    replaceSetting(nodes.get(launcher), name, value, "auto");
    mended.add(launcherOf(launcher));
  }
  const fresh = new Set(Object.keys(added).map(launcherOf));
  return { added: [...fresh], mended: [...mended].filter((launcher) => !fresh.has(launcher)) };
}

function create(settings, title, beside) {
  const launcher = LiteGraph.createNode(LAUNCHER, title);
  beside.graph.add(launcher);
  for (const widget of launcher.widgets.filter(({ name }) => name in settings)) widget.value = settings[widget.name];
  placeBeside(launcher, beside);
  return launcher;
}

function whereAre(launchers) {
  const subgraphs = new Set(launchers.map(({ graph }) => graph).filter((graph) => graph !== app.rootGraph));
  return subgraphs.size ? ` inside ${[...subgraphs].map(({ name }) => `“${name}”`).join(" and ")}` : "";
}
