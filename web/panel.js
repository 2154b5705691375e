// The sidebar panel: its state, its buttons and its link to the server. pool_view.js draws each pool.

import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";
import { element, update } from "./dom.js";
import { tell } from "./plan.js";
import { poolView } from "./pool_view.js";
import { runView } from "./run_view.js";
import { joinTimelines } from "./timeline.js";

const DISMISSED = "Splitreel.Dismissed"; // in the browser's storage: the times of errors

export class Panel {
  #pools = null; // until the server has answered
  #problem = "";
  #acting = false;
  #shown = false;
  #run = null; // the record of the latest prompt with our nodes

  constructor(addLauncher) {
    this.body = element("div", { class: "splitreel-body" });
    this.body.addEventListener("click", ({ target: { dataset } }) => dataset.dismisses && this.#dismiss(dataset));
    this.free = button("Free memory", "Unload the workers' models. The next run loads them again.", () =>
      this.#act("free"),
    );
    this.stop = button("Stop workers", "End the worker processes. The next run starts new ones.", () =>
      this.#confirmStop(),
    );
    this.measure = button("Measure again", "Forget the devices' kept speeds. The next run measures them.", async () => {
      await this.#act("measure");
      if (!this.#problem) tell("info", "The next run measures the devices again, so last bits may change.");
    });
    this.root = element(
      "div",
      { class: "splitreel-panel" },
      element(
        "header",
        {},
        element("h2", {}, "Splitreel"),
        button("Add launcher", "Wire a launcher into this graph.", addLauncher),
      ),
      this.body,
      element("footer", {}, this.free, this.stop, this.measure),
    );
    api.addEventListener("splitreel.status", ({ detail }) => this.#shown && this.#take(detail));
    api.addEventListener("reconnected", () => this.#shown && this.#ask("status"));
    api.addEventListener("reconnecting", () => this.#fail("The connection to ComfyUI is lost."));
  }

  /** ComfyUI calls this again whenever it redraws the sidebar. */
  show(container) {
    if (this.#shown && this.root.parentNode === container) return;
    container.replaceChildren(this.root);
    container.classList.add("splitreel-container");
    this.#shown = true;
    this.#draw();
    this.#ask("status");
  }

  hide() {
    this.#shown = false;
    this.root.parentNode?.classList.remove("splitreel-container");
    this.root.remove();
  }

  async #ask(route, options) {
    try {
      const response = await api.fetchApi(`/splitreel/${route}`, options);
      if (!response.ok) throw new Error(`${response.status} ${response.statusText}`);
      const status = await response.json();
      this.#pools = null; // a whole timeline has come
      this.#take(status);
    } catch (error) {
      this.#fail(`ComfyUI did not answer (${error.message}).`);
    }
  }

  async #act(route) {
    this.#acting = true;
    this.#draw();
    await this.#ask(route, { method: "POST" });
    this.#acting = false;
    this.#draw();
  }

  async #confirmStop() {
    await this.#ask("status"); // the last event may be half a second old
    const question = { title: "Stop the workers?", message: "The present run needs them, so it will fail." };
    const atWork = this.#isRunning || this.#pools?.some(({ state }) => state === "busy" || state === "starting");
    if (!atWork || (await app.extensionManager.dialog.confirm(question))) await this.#act("stop");
  }

  get #isRunning() {
    return this.#run?.state === "running";
  }

  #dismiss({ dismisses: time }) {
    localStorage.setItem(DISMISSED, [...dismissed().slice(-20), time].join(" "));
    this.#draw();
  }

  #take({ pools, run }) {
    this.#run = run;
    this.#pools = pools.map((pool) =>
      joinTimelines(
        pool,
        this.#pools?.find(({ devices }) => devices === pool.devices),
      ),
    );
    this.#problem = "";
    this.#draw();
  }

  #fail(problem) {
    this.#pools = this.#run = null;
    this.#problem = problem;
    this.#draw();
  }

  #draw() {
    // A pool that has stopped is of interest only if it was the last in use, or has an error to tell of.
    const pools = (this.#pools ?? [])
      .map((pool) => (dismissed().includes(String(pool.last_error?.time)) ? { ...pool, last_error: null } : pool))
      .filter((pool, index) => !index || pool.state !== "stopped" || pool.last_error);
    const views = pools.map(poolView);
    if (this.#problem) views.push(notice("No status", this.#problem));
    else if (this.#pools?.length === 0) views.push(notice("No workers yet", NO_WORKERS));
    update(this.body, [element("div", {}, this.#run && runView(this.#run)), ...views]);
    this.free.disabled = this.#acting || !pools.some(({ state, models }) => state === "idle" && models);
    this.measure.disabled = this.#acting || this.#isRunning;
    this.stop.disabled = this.#acting || !(this.#isRunning || pools.some(({ state }) => state !== "stopped"));
  }
}

const NO_WORKERS =
  "They start when a graph with a Splitreel Launcher runs. To try them without a download, open the set-up check in Templates.";

function dismissed() {
  return localStorage.getItem(DISMISSED)?.split(" ") ?? [];
}

function notice(title, text) {
  const icon = element("i", { class: "pi pi-microchip", "aria-hidden": "true" });
  return element("div", { class: "splitreel-notice" }, icon, element("h3", {}, title), element("p", {}, text));
}

function button(label, title, onClick) {
  const made = element("button", { type: "button", title }, label);
  made.addEventListener("click", onClick);
  return made;
}
