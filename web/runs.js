// Which run each tab of the editor shows: the latest of its own that has started, or has been refused.

import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";

const MOST_KEPT = 500;
const runs = new Map(); // by prompt id: `{ isRunning, record }`, where only a prompt with our nodes gets a record
const attempts = new WeakMap(); // by tab: `{ promptId, errors }`, oldest first. A refused prompt has no id

/** `{ isRefused, errors, isRunning, record }`, or undefined if the open tab has not been run. */
export function shownRun() {
  const attempt = attempts.get(openTab())?.findLast(({ promptId }) => !promptId || runs.has(promptId));
  return attempt && { isRefused: !attempt.promptId, errors: attempt.errors ?? {}, ...runs.get(attempt.promptId) };
}

export function followRuns(onChange) {
  const note = (promptId, news) => {
    runs.set(promptId, { ...runs.get(promptId), ...news });
    if (runs.size > MOST_KEPT) runs.delete(runs.keys().next().value);
    onChange();
  };
  api.addEventListener("execution_start", ({ detail }) => note(detail.prompt_id, { isRunning: true }));
  api.addEventListener("splitreel.summary", ({ detail }) => note(detail.prompt_id, { record: detail.run }));
  for (const ending of ["execution_success", "execution_error", "execution_interrupted"])
    api.addEventListener(ending, ({ detail }) => note(detail.prompt_id, { isRunning: false }));
  // The end of a run may have been missed.
  api.addEventListener("reconnected", () => runs.forEach((run, id) => run.isRunning && recover(id, note)));

  const queuePrompt = api.queuePrompt;
  api.queuePrompt = async function (...args) {
    const tab = openTab();
    const add = (promptId, errors) => {
      if (tab) attempts.set(tab, [...(attempts.get(tab) ?? []), { promptId, errors }].slice(-MOST_KEPT));
      onChange();
    };
    try {
      const answer = await queuePrompt.apply(this, args);
      add(answer.prompt_id, answer.node_errors);
      return answer;
    } catch (error) {
      add(undefined, error.response?.node_errors);
      throw error;
    }
  };

  // A switch of tabs and an undo both build every node anew, and name their tab. Any other load is a fresh copy.
  for (const name of ["loadGraphData", "loadApiJson"]) {
    const load = app[name];
    app[name] = async function (...args) {
      const result = await load.apply(this, args);
      if (!(args[3] instanceof Object)) attempts.delete(openTab());
      onChange();
      return result;
    };
  }
}

async function recover(promptId, note) {
  const history = await (await api.fetchApi(`/history/${encodeURIComponent(promptId)}`)).json();
  const { running } = await (await api.fetchApi("/splitreel/status")).json();
  if (history[promptId] || !running)
    note(promptId, { isRunning: false, record: history[promptId]?.prompt[3].splitreel_run });
}

function openTab() {
  return app.extensionManager.workflow.activeWorkflow;
}
