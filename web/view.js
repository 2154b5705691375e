// Moving the view so that what matters is neither off the screen nor under the sidebar.

import { app } from "../../scripts/app.js";

const LEAST_SCALE = 0.7;
const MARGIN = [40, 60]; // in pixels

/** ComfyUI fits a template on the whole canvas: under an open sidebar too, and so small that it may draw no text. */
export function showTemplateLegibly() {
  const { extra, nodes } = app.rootGraph;
  if (!extra?.splitreel_template) return;
  delete extra.splitreel_template; // from here on the view is the user's
  requestAnimationFrame(() => {
    const { ds } = app.canvas;
    const start = [0, 1].map((axis) => Math.min(...nodes.map(({ pos }) => pos[axis])));
    const { corner } = freeArea();
    if (ds.scale >= LEAST_SCALE && ds.convertOffsetToCanvas(start)[0] >= corner[0]) return;
    ds.scale = Math.max(ds.scale, LEAST_SCALE);
    ds.offset = start.map((place, axis) => (corner[axis] + MARGIN[axis]) / ds.scale - place);
    app.canvas.setDirty(true, true);
  });
}

/** Pan as little as it takes. */
export function reveal({ pos, size }) {
  const { ds } = app.canvas;
  const area = freeArea();
  const from = ds.convertOffsetToCanvas(pos);
  ds.offset = from.map((start, axis) => {
    const spare = area.corner[axis] + area.size[axis] - MARGIN[axis] - (start + size[axis] * ds.scale);
    return ds.offset[axis] + Math.max(Math.min(0, spare), area.corner[axis] + MARGIN[axis] - start) / ds.scale;
  });
}

/** The part of the canvas that no toolbar or panel covers, in its own pixels. */
function freeArea() {
  const canvas = app.canvas.canvas.getBoundingClientRect();
  const free = document.querySelector(".graph-canvas-panel")?.getBoundingClientRect() ?? canvas;
  return { corner: [free.left - canvas.left, free.top - canvas.top], size: [free.width, free.height] };
}
