// Asking the server where a prompt needs launchers, and the setting that gives them to every prompt that is queued.

import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";
import { allNodes } from "./graphs.js";

export const LAUNCHER = "SplitreelLauncher";

export const AUTO_SETTING = {
  id: "Splitreel.AutoLaunch",
  category: ["Splitreel", "Launcher", "Add launchers to every run"],
  name: "Add launchers to every run",
  tooltip: "A graph without launchers gains them as it is queued. The workflow stays as it is, and opens anywhere.",
  type: "boolean",
  defaultValue: false,
};

/** The answer of POST /splitreel/plan, or undefined once the user has been told why there is none. */
export async function askPlan(request) {
  try {
    const response = await api.fetchApi("/splitreel/plan", { method: "POST", body: JSON.stringify(request) });
    if (response.ok) return await response.json();
    tell("error", `This graph cannot be planned. ${await response.text()}`);
  } catch (error) {
    tell("error", `ComfyUI did not answer (${error.message}).`);
  }
  return undefined;
}

export function launchQueuedPrompts() {
  const queuePrompt = api.queuePrompt;
  api.queuePrompt = async function (number, data, ...rest) {
    // A launcher of the user's own, even a bypassed one, says how they want this graph run.
    const isWanted =
      app.extensionManager.setting.get(AUTO_SETTING.id) &&
      !allNodes(app.rootGraph).some(({ node }) => node.comfyClass === LAUNCHER);
    const plan = isWanted ? await askPlan({ prompt: data.output, automatic: true }) : undefined;
    return queuePrompt.call(this, number, plan ? { ...data, output: plan.prompt } : data, ...rest);
  };
}

export function tell(severity, detail, { stays = false } = {}) {
  const life = severity === "success" || severity === "info" ? 6000 : 12000;
  app.extensionManager.toast.add({ severity, summary: "Splitreel", detail, life: stays ? undefined : life });
}
