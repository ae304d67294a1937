// Polls the server's background job.
import { callApi, loadSite } from "./api.js";
import { h, renderButton, renderError, renderMessage, setChildren } from "./dom.js";

const POLL_INTERVAL_MS = 400;

/** Returns the status of the running job if it is of type `kind`, or else null. */
export async function fetchRunningJob(kind) {
  const status = await callApi("job");
  return status?.kind === kind && status.state === "running" ? status : null;
}

export function renderJobLog(status) {
  return status.notes.length > 0 && h("ul.stack", {}, status.notes.map((note) => h("li.muted", {}, renderMessage(note))));
}

/** Renders progress into `container`. Returns the final status, or null if the user has left the page. */
export async function waitForJob(container, status) {
  const taskLabel = h("p", { role: "status" });
  const progressBar = h("progress", { "aria-label": "Progress" });
  const cancelButton = renderButton("Cancel", () => {
    cancelButton.disabled = true;
    return callApi("job/cancel", {});
  });
  setChildren(container, h("div.card.stack", {}, taskLabel, progressBar, h("div.actions", {}, cancelButton)));
  while (status.state === "running") {
    const isDeterminate = status.total && status.done < status.total;
    setChildren(taskLabel, status.task, isDeterminate ? `: ${status.done} of ${status.total}` : "…");
    if (isDeterminate) progressBar.value = status.done / status.total;
    else progressBar.removeAttribute("value");
    await new Promise((resolve) => setTimeout(resolve, POLL_INTERVAL_MS));
    // The job continues while the server is unreachable, so polling continues too.
    const offlineStatus = { ...status, task: "Waiting for fieldmark", total: null };
    status = await callApi("job").catch((error) => (error.status === 0 ? offlineStatus : Promise.reject(error)));
    if (!status) { // another guide has been opened, or the server has restarted
      setChildren(container, h("p.note", {}, "The server has no record of that job. Reload the page."));
      return null;
    }
  }
  if (status.state === "done") await loadSite();
  setChildren(container, status.state === "cancelled" && h("p.note", {}, "Cancelled."),
    status.error && [renderError(status.error, {}), status.kind === "add" && renderJobLog(status)]);
  return container.isConnected ? status : null;
}
