// Client of the JSON API, and the cached description of the open guide.

export const site = {};
let classSummaries = new Map(); // by label

function createError(message, status) {
  return Object.assign(new Error(message), { status });
}

/** Sends a GET, or a POST if there is a `body`. Errors have a displayable message and a `status`, which is 0 without a response. */
export async function callApi(path, body, guideId = site.guide_id) {
  // The server rejects the request if another tab has opened another guide.
  const headers = guideId ? { "Fieldmark-Guide": guideId } : {};
  const options = body === undefined ? { headers } : { method: "POST", body, headers };
  if (body !== undefined && !(body instanceof Blob)) {
    options.body = JSON.stringify(body);
    headers["Content-Type"] = "application/json";
  }
  let response;
  try {
    response = await fetch(`/api/${path}`, options);
  } catch {
    throw createError("Cannot reach fieldmark. Check that it is still running, and try again.", 0);
  }
  const isJson = response.headers.get("Content-Type")?.includes("json") && response.status !== 204;
  if (response.ok) return isJson ? response.json() : response.blob();
  const detail = isJson ? (await response.json()).detail : `That failed: ${response.statusText}.`;
  throw createError(detail, response.status);
}

/** Posts `file` as the request body, after checking its size and that it is readable. */
export async function uploadFile(path, file) {
  if (!file.size) throw createError("That file is empty.", 400);
  if (file.size > site.photo_bytes) {
    throw createError(`That file is over ${site.photo_bytes >> 20} MB. Save it smaller.`, 413);
  }
  // `fetch` reports a directory, or a file that has been moved, as a network error.
  await file.slice(0, 1).arrayBuffer().catch(() => {
    throw createError("That file cannot be read. It may be a folder, or have been moved.", 400);
  });
  return callApi(path, file);
}

/** Returns a query string without the null and empty values. */
export function buildQuery(params) {
  return new URLSearchParams(Object.entries(params).filter(([, value]) => value != null && value !== ""));
}

/** Returns the URL fragment of a page. */
export function buildLink(page, params = {}) {
  return `#/${page}?${buildQuery(params)}`.replace(/\?$/, "");
}

/** Navigates to `page`, and renders it again if it is the current one. */
export function navigateTo(page) {
  if (location.hash === buildLink(page)) dispatchEvent(new Event("hashchange"));
  else location.hash = buildLink(page);
}

/** Refreshes `site`, and dispatches a "site" event. */
export async function loadSite() {
  const latest = await callApi("site");
  if (latest.edition !== site.edition) {
    const summaries = latest.guide?.has_photos ? await callApi("classes", undefined, latest.guide_id) : [];
    classSummaries = new Map(summaries.map((summary) => [summary.label, summary]));
  }
  Object.assign(site, latest, { labels: classSummaries.size ? [...classSummaries.keys()] : Object.keys(latest.guide?.classes ?? {}) });
  dispatchEvent(new Event("site"));
}

/** Makes the server open the guide at `path`, and navigates to `page`. */
export async function openGuide(path, page) {
  await callApi("open", { guide: path });
  await loadSite();
  navigateTo(page);
}

/** Returns the example tiles of a class. */
export function getExamples(label) {
  return classSummaries.get(label)?.examples ?? [];
}
