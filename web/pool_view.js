// One pool of GET /splitreel/status, as elements.

import { counted, element } from "./dom.js";
import { TIMELINE_SECONDS, timelineEnd, timelineView, waitingShare } from "./timeline.js";

const TOPIC_ORDER = ["layout", "weights", "kernel", "text encoder", "encode", "decode"];

export function poolView(pool) {
  const size = pool.hosts.reduce((total, { workers }) => total + workers, 0);
  const title = element("h3", {}, counted(size, "worker"), " ", muted(pool.devices.replaceAll(",cuda:", ",")));
  return element(
    "section",
    { class: "splitreel-pool", "data-devices": pool.devices },
    row(title, state(pool.state)),
    element("div", { class: "splitreel-host" }, pool.last_error && errorView(pool.last_error)),
    pool.hosts.map((host, index) => hostView(pool, host, index === 0)),
    pool.workers.length ? [legend(), factsView(pool)] : muted("The next run starts them again.", "p"),
  );
}

function hostView(pool, host, isMain) {
  const workers = pool.workers.filter((worker) => worker.host === host.name);
  const end = timelineEnd(pool);
  const heading = row(element("h4", {}, isMain ? "ComfyUI's host" : host.name), muted(hostLink(pool, host, isMain)));
  return element(
    "div",
    { class: "splitreel-host" },
    pool.hosts.length > 1 && heading,
    workers.map((worker) => workerView(worker, end)),
  );
}

function hostLink(pool, host, isMain) {
  if (isMain) return counted(host.workers, "worker");
  if (pool.state === "stopped") return "not connected";
  return host.bandwidth ? `link ${bytes(host.bandwidth)}/s` : "connecting";
}

function workerView(worker, end) {
  const { rank, device, name, memory, total_memory: total, timeline } = worker;
  const label = device.replace("cuda:", "GPU ").replace(/^cpu$/, "CPU") || "Worker"; // until another host has reported
  const fill = element("span");
  fill.style.width = `${total ? Math.min(100, (100 * memory) / total) : 0}%`;
  return element(
    "div",
    { class: "splitreel-worker" },
    row(
      element("span", { title: name }, element("b", {}, label), " ", muted(`rank ${rank}${name && ` · ${name}`}`)),
      state(worker.state),
    ),
    timelineView(timeline, end),
    element(
      "div",
      { class: "splitreel-row splitreel-figures" },
      element("span", { class: "splitreel-meter", title: "Memory that this worker holds" }, fill),
      element("span", { class: "splitreel-memory" }, total ? `${bytes(memory)} of ${bytes(total)}` : "memory unknown"),
      timeline.length > 0 && element("span", {}, `${Math.round(100 * waitingShare(timeline))}% waiting`),
    ),
  );
}

function legend() {
  const key = (name) => element("span", { class: `splitreel-key splitreel-${name}` }, name);
  const span = element("span", {}, `last ${TIMELINE_SECONDS} s`);
  return element("div", { class: "splitreel-row splitreel-figures" }, key("computing"), key("waiting"), span);
}

function factsView({ notes, link, bandwidth, host_bandwidth: hostBandwidth, models }) {
  const topics = new Set([...TOPIC_ORDER.filter((topic) => topic in notes), ...Object.keys(notes)]);
  const speeds = [
    bandwidth && `${bytes(bandwidth)}/s${hostBandwidth ? " inside a host" : ""}`,
    hostBandwidth && `${bytes(hostBandwidth)}/s between hosts`,
  ].filter(Boolean);
  const facts = [...topics].map((topic) => [topic, notes[topic]]);
  if (speeds.length) facts.push(["link", `${link} (${speeds.join(", ")}, as measured)`]);
  facts.push(["models", models ? `${models} loaded` : "none loaded"]);
  return element(
    "dl",
    {},
    facts.flatMap(([topic, text]) => [element("dt", {}, topic), noteView(text)]),
  );
}

/** A note reads "choice (why)". Several are joined by "and". */
function noteView(text) {
  const parts = text.split(/(?<=\)) and /).map((part) => {
    const [, choice, why] = part.match(/^(.+?) \((.*)\)$/s) ?? [null, part];
    return element("div", {}, choice, why && muted(why, "div"));
  });
  return element("dd", {}, parts);
}

function errorView({ text, time }) {
  const button = element("button", { type: "button", "data-dismisses": time }, "Dismiss");
  const when = new Date(time * 1000).toLocaleString([], { weekday: "short", hour: "numeric", minute: "2-digit" });
  return element(
    "div",
    { class: "splitreel-error" },
    row(element("b", {}, "Last error"), muted(when), button),
    element("p", {}, text),
  );
}

function state(name) {
  return element("span", { class: "splitreel-state", "data-state": name }, name);
}

export function row(...children) {
  return element("div", { class: "splitreel-row" }, children);
}

export function muted(text, tag = "span") {
  return element(tag, { class: "splitreel-muted" }, text);
}

function bytes(count) {
  return count < 1e9 ? `${Math.round(count / 1e6)} MB` : `${(count / 1e9).toFixed(1)} GB`;
}
