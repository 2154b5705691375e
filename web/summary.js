// How the last run went: as text at the foot of a launcher or a set-up check, and as a badge on what hides one.

import { app } from "../../scripts/app.js";
import { counted, element } from "./dom.js";
import { allNodes } from "./graphs.js";
import { LAUNCHER, tell } from "./plan.js";
import { shownRun } from "./runs.js";

const HEIGHT = 26;
const ROW_HEIGHT = 18;
const CHARACTER_WIDTH = 5.9;
const NOT_RUN = "Not run yet";
const [PLAIN, WARNING, FAILURE] = ["#0F1F0F", "#8a4b00", "#8f1d1d"];
const feet = new WeakMap();
const badges = new WeakMap();
const told = new WeakMap(); // by tab: the notices of its latest record, all of which have had their toast

// The element has no size while it is off screen, so rows are estimated.
function heightOf(foot, node) {
  const rows = [...foot.children].map(({ textContent }) => Math.ceil(textContent.length / charactersPerRow(node)));
  return HEIGHT + ROW_HEIGHT * (rows.reduce((total, count) => total + count, 0) - 1);
}

function charactersPerRow(node) {
  return Math.max(20, (node.size[0] - 24) / CHARACTER_WIDTH);
}

export function addSummary(node) {
  const foot = element("div", { class: "splitreel-foot" }, rowsOf({ line: NOT_RUN }));
  const widget = node.addDOMWidget("summary", "splitreelSummary", foot, {
    serialize: false, // keeps it out of the prompt
    hideInPanel: true,
    margin: 4,
    getMinHeight: () => heightOf(foot, node),
    getMaxHeight: () => heightOf(foot, node),
  });
  widget.serialize = false; // keeps it out of the saved workflow
  feet.set(node, foot);
  node.setSize([Math.max(node.size[0], 340), node.computeSize()[1]]);
}

export function showSummaries() {
  const [run, nodes, marks] = [shownRun(), allNodes(app.rootGraph), new Map()];
  const mark = (owner, report) => {
    if (report.badge && !marks.get(owner)?.notices?.length) marks.set(owner, report);
  };
  const hidden = [];
  for (const { id, node, parents } of nodes.filter((each) => feet.has(each.node))) {
    const report = reportOn(id, node.comfyClass === LAUNCHER, run);
    fill(node, report);
    for (const parent of parents) mark(parent, report);
    if (node.graph !== app.canvas.graph) hidden.push(...(report.notices ?? []));
  }
  // A launcher that was added as the prompt was queued has no node, so its loader stands in.
  const byId = new Map(nodes.map((each) => [each.id, each]));
  for (const [id, { source }] of Object.entries(run?.record?.nodes ?? {}).filter(([id]) => !byId.has(id))) {
    const [report, loader] = [reportOn(id, true, run), byId.get(source)];
    for (const owner of loader ? [loader.node, ...loader.parents] : []) mark(owner, report);
    hidden.push(...report.notices);
  }
  for (const { node } of nodes) setBadge(node, marks.get(node));
  if (run?.record) tellOnce(hidden);
  app.canvas.setDirty(true, true);
}

function reportOn(id, isLauncher, run) {
  if (!run) return { line: NOT_RUN };
  const reasons = run.errors[id]?.errors.map(({ type, message, details }) =>
    type === "custom_validation_failed" ? details.replace(/^\w+ - /, "") : `${message}: ${details}`,
  );
  if (reasons) return { notices: reasons, line: "This run was refused", badge: "refused", colour: FAILURE };
  if (run.isRefused) return { line: "This run was refused, because of another node" };
  const report = run.record?.nodes[id];
  if (!report) return run.isRunning ? { line: "Running…", badge: "running" } : { line: "Not used in the last run" };
  if (!isLauncher) return report;
  const colour = report.notices.length ? WARNING : PLAIN;
  return { ...report, times: run.record.times, badge: verdictOf(run.record, report), colour };
}

/** In a few words. `report` is one launcher's part of the record. */
export function verdictOf({ state, stages, split }, report) {
  if (state !== "done") return state;
  if (report.notices.some((text) => text.startsWith("Sampling"))) return "ran unsplit";
  const most = Math.max(...stages.map(({ workers }) => workers));
  const hasWorked = most || stages.some(({ name }) => name !== "other");
  const verdict = split ? `split over ${counted(most, "worker")}` : hasWorked ? "not split" : "no new work";
  return report.notices.length ? `${verdict}, with a notice` : verdict;
}

function rowsOf({ notices = [], line, times }) {
  const rows = (text, attributes) => text.split("\n").map((row) => element("div", attributes, row));
  return [
    ...notices.flatMap((text) => rows(text, { class: "splitreel-warning" })),
    ...rows(line, { class: "splitreel-summary", ...(line === NOT_RUN && { "data-empty": "" }) }),
    ...(times ? rows(times, { class: "splitreel-times" }) : []),
  ];
}

function fill(node, report) {
  const [foot, rows] = [feet.get(node), rowsOf(report)];
  if (rows.map((row) => row.textContent).join("") === foot.textContent) return;
  const wasSnug = node.size[1] <= node.computeSize()[1];
  foot.replaceChildren(...rows);
  const least = node.computeSize()[1];
  node.setSize([node.size[0], wasSnug ? least : Math.max(node.size[1], least)]);
}

function setBadge(node, report) {
  const index = node.badges.indexOf(badges.get(node));
  if (index >= 0) node.badges.splice(index, 1);
  if (!report || LiteGraph.vueNodesMode) return; // Nodes 2.0 reads badges only once, so this one would go stale
  const onClick = () => (app.extensionManager.sidebarTab.activeSidebarTabId = "splitreel");
  const badge = new LGraphBadge({ text: `Splitreel: ${report.badge}`, bgColor: report.colour || PLAIN, onClick });
  badges.set(node, () => badge);
  node.badges.push(badges.get(node));
}

/** Such a toast stays until it is closed, as a run may end while nobody looks. */
function tellOnce(notices) {
  const tab = app.extensionManager.workflow.activeWorkflow;
  for (const notice of new Set(notices)) if (!told.get(tab)?.includes(notice)) tell("warn", notice, { stays: true });
  told.set(tab, notices);
}
