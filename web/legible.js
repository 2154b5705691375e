// ComfyUI fits a whole template on the screen. On a small one it then zooms out so far that it draws no text.

import { app } from "../../scripts/app.js";

const LEAST_SCALE = 0.7;
const MARGIN = [100, 140]; // in pixels, clear of the toolbars

export function showTemplateLegibly() {
  const { extra, nodes } = app.rootGraph;
  if (!extra?.splitreel_template) return;
  delete extra.splitreel_template; // from here on the view is the user's
  requestAnimationFrame(() => {
    const { ds } = app.canvas;
    if (ds.scale >= LEAST_SCALE) return;
    ds.scale = LEAST_SCALE;
    ds.offset = MARGIN.map((margin, axis) => margin / ds.scale - Math.min(...nodes.map(({ pos }) => pos[axis])));
    app.canvas.setDirty(true, true);
  });
}
