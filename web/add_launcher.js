// The command that wires a launcher in after each LTX loader.

import { app } from "../../scripts/app.js";
import { counted } from "./dom.js";
import { linksFrom, nodeOf, placeBeside, splice } from "./graphs.js";
import { LAUNCHER, planLaunchers } from "./launch_plan.js";

export const ADD_LAUNCHER_LABEL = "Splitreel: add launcher to this graph";

const [MODEL_SLOT, VAE_SLOT] = [0, 1];
const [ACTIVE, BYPASSED] = [0, 4];

export async function addLauncher() {
  const { output: prompt } = await app.graphToPrompt();
  const plan = planLaunchers(prompt, (type) => LiteGraph.registered_node_types[type]?.nodeData?.output ?? []);
  const live = ([id, slot]) => ({ node: nodeOf(app.rootGraph, id), slot });

  // A subgraph that is used twice has its loader in the prompt twice.
  const launches = new Map(
    plan.launches.map(({ model, vaes }) => [live(model).node, { ...live(model), vaes: vaes.map(live) }]),
  );
  const launchedVaes = new Set();
  let launchers;
  app.canvas.emitBeforeChange();
  try {
    launchers = [...launches.values()].map((launch) => wake(launch, launchedVaes) ?? insert(launch, launchedVaes));
  } finally {
    app.canvas.emitAfterChange();
  }
  app.canvas.selectItems(launchers.filter(({ graph }) => graph === app.canvas.graph));
  app.canvas.setDirty(true, true);

  for (const id of plan.foreign) {
    const { title } = nodeOf(app.rootGraph, id);
    tell("warn", `Workers cannot load a model with “${title}”. Use Load Checkpoint or Load Diffusion Model.`);
  }
  const vaeLoaders = new Set([...launches.values()].flatMap(({ vaes }) => vaes.map(({ node }) => node)));
  for (const { title } of [...vaeLoaders].filter((node) => !launchedVaes.has(node))) {
    tell("warn", `“${title}” decodes outside the workers. To change that, wire it through a launcher by hand.`);
  }
  if (launchers.length) {
    tell("success", `Added ${counted(launchers.length, "launcher")}${whereAre(launchers)}.`);
  } else if (Object.values(prompt).some((node) => node.class_type === LAUNCHER)) {
    tell("info", "This graph has its launcher already.");
  } else if (!plan.foreign.length) {
    tell("info", "No LTX model is in use in this graph. Muted and bypassed nodes do not count.");
  }
}

/** Switch a bypassed launcher back on, rather than adding a second. */
function wake({ node, slot, vaes }, launchedVaes) {
  const targets = linksFrom(node, slot).map((link) => node.graph.getNodeById(link.target_id));
  const launcher = targets.find((target) => target?.comfyClass === LAUNCHER && target.mode === BYPASSED);
  if (!launcher) return undefined;
  launcher.mode = ACTIVE;
  for (const vae of vaes) launchedVaes.add(vae.node); // its wiring is the user's own
  return launcher;
}

function insert({ node, slot, vaes }, launchedVaes) {
  const launcher = LiteGraph.createNode(LAUNCHER);
  node.graph.add(launcher);
  placeBeside(launcher, node);
  splice(node, slot, launcher, MODEL_SLOT);
  const vae = vaes.find((vae) => vae.node.graph === node.graph && !launchedVaes.has(vae.node));
  if (vae) {
    splice(vae.node, vae.slot, launcher, VAE_SLOT);
    launchedVaes.add(vae.node);
  }
  return launcher;
}

function whereAre(launchers) {
  const subgraphs = new Set(launchers.map(({ graph }) => graph).filter((graph) => graph !== app.rootGraph));
  return subgraphs.size ? ` inside ${[...subgraphs].map(({ name }) => `“${name}”`).join(" and ")}` : "";
}

function tell(severity, detail) {
  app.extensionManager.toast.add({ severity, summary: "Splitreel", detail, life: severity === "warn" ? 12000 : 6000 });
}
