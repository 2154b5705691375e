// Asking the server where a prompt needs launchers, and the setting that gives them to every prompt that is queued.

import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";

export const LAUNCHER = "SplitreelLauncher";

export const AUTO_SETTING = {
  id: "Splitreel.AutoLaunch",
  category: ["Splitreel", "Launcher", "Add launchers to every run"],
  name: "Add launchers to every run",
  tooltip: "Each queued prompt gains launchers on all GPUs. The workflow itself stays as it is, and opens anywhere.",
  type: "boolean",
  defaultValue: false,
};

/** The answer of POST /splitreel/plan, or undefined once the user has been told why there is none. */
export async function askPlan(prompt, fixed = []) {
  try {
    const response = await api.fetchApi("/splitreel/plan", { method: "POST", body: JSON.stringify({ prompt, fixed }) });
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
    const plan = app.extensionManager.setting.get(AUTO_SETTING.id) ? await askPlan(data.output) : undefined;
    return queuePrompt.call(this, number, plan ? { ...data, output: plan.prompt } : data, ...rest);
  };
}

export function tell(severity, detail) {
  const life = severity === "success" || severity === "info" ? 6000 : 12000;
  app.extensionManager.toast.add({ severity, summary: "Splitreel", detail, life });
}
