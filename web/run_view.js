// The record of the latest run, as elements of the panel.

import { counted, element } from "./dom.js";
import { muted, row } from "./pool_view.js";
import { verdictOf } from "./summary.js";

export function runView(run) {
  const notices = [...new Set(Object.values(run.nodes).flatMap((report) => report.notices))];
  const isRunning = run.state === "running";
  const when = new Date(run.started_at * 1000).toLocaleTimeString([], { hour: "numeric", minute: "2-digit" });
  const title = element("h3", {}, isRunning ? "This run" : "Last run", " ", muted(when));
  return element(
    "section",
    { class: "splitreel-run" },
    row(title, muted(verdictOf(run, { notices }))),
    notices.map((text) => element("p", { class: "splitreel-warning" }, text)),
    element(
      "div",
      { class: "splitreel-stages" },
      run.stages.flatMap((stage) => stageView(stage, run.seconds)),
      !isRunning && [
        element("b", {}, "In all"),
        element("span"),
        element("b", { class: "splitreel-seconds" }, `${run.seconds.toFixed(1)} s`),
      ],
    ),
  );
}

function stageView({ name, seconds, workers }, total) {
  const bar = element("span", { style: `width: ${total ? (100 * seconds) / total : 0}%` });
  return [
    element("span", { class: "splitreel-stage" }, name),
    element("span", { class: "splitreel-meter", "data-split": workers > 1 }, bar),
    element("span", { class: "splitreel-seconds" }, `${seconds.toFixed(1)} s`),
    muted(workers > 1 ? counted(workers, "worker") : name === "other" ? "" : "one device"),
  ];
}
