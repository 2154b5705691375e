// A worker's recent time, drawn as computing against waiting. A span is [start, end, share spent waiting].

import { svgElement } from "./dom.js";

export const TIMELINE_SECONDS = 30;

/** When a pool last worked. All its timelines end there, so a finished run stays on show. */
export function timelineEnd(pool) {
  return Math.max(0, ...pool.workers.map(({ timeline }) => timeline.at(-1)?.[1] ?? 0));
}

/** An event holds only the newest spans, so the earlier ones are kept from `before`. */
export function joinTimelines(pool, before) {
  const since = timelineEnd(pool) - TIMELINE_SECONDS;
  const workers = pool.workers.map((worker, rank) => {
    const [first] = worker.timeline;
    const earlier = before?.workers[rank]?.timeline ?? [];
    const kept =
      pool.state === "starting" ? [] : earlier.filter(([, end]) => end > since && (!first || end < first[1]));
    return { ...worker, timeline: [...kept, ...worker.timeline] };
  });
  return { ...pool, workers };
}

export function waitingShare(timeline) {
  const sum = (weight) => timeline.reduce((total, [start, end, share]) => total + (end - start) * weight(share), 0);
  return sum((share) => share) / (sum(() => 1) || 1);
}

export function timelineView(timeline, end) {
  const x = (time) => (time - end + TIMELINE_SECONDS).toFixed(2);
  // One path a colour, because separate rectangles show seams. Waiting hangs from the top, over the computing.
  const bars = (height) =>
    timeline.map(([from, to, share]) => `M${x(from)} 0H${x(to)}V${height(share)}H${x(from)}z`).join("");
  const label = `Waiting for ${Math.round(100 * waitingShare(timeline))}% of its recent work`;
  return svgElement(
    "svg",
    { class: "splitreel-timeline", viewBox: `0 0 ${TIMELINE_SECONDS} 1`, preserveAspectRatio: "none", role: "img" },
    svgElement("title", {}, timeline.length ? label : "No recent work"),
    svgElement("path", { class: "splitreel-computing", d: bars(() => 1) }),
    svgElement("path", { class: "splitreel-waiting", d: bars((share) => share) }),
  );
}
