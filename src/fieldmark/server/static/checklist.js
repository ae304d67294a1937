// The checklist that this browser uses: the user's, the server's default, or none.
import { callApi, site } from "./api.js";
import { getGuideValue } from "./storage.js";

const MAX_STORED_NAMES = 200;

// Stored fields: `text`; `use`, the source; `own`, the number of classes in `text`; `unmatched`.
const getStoredChecklist = () => getGuideValue("checklist");

/** Returns `{ text, source, classCount, unmatched }`. `source` is "own", "server" or "none". Only "own" has `unmatched`. */
export function getChecklist() {
  const { text = "", own: classCount = 0, use: source = "server", unmatched } = getStoredChecklist().get() ?? {};
  if (source === "own") return { text, source, classCount, unmatched };
  return source === "server" && site.checklist ? { text, source, classCount: site.checklist.length } : { text, source: "none" };
}

/** Merges `fields` into the stored checklist, and dispatches a "checklist" event. */
export function updateChecklist(fields) {
  getStoredChecklist().set({ ...getStoredChecklist().get(), ...fields });
  dispatchEvent(new Event("checklist"));
}

/** Sends `text` to the server, and returns its id and the fields to store for it. */
export async function matchChecklist(text) {
  const { id, labels, unmatched, suggestions } = await callApi("checklists", { text });
  const typos = Object.entries(suggestions);
  const others = unmatched.filter((name) => !Object.hasOwn(suggestions, name)).map((name) => [name, null]);
  const names = [...typos, ...others].slice(0, MAX_STORED_NAMES); // pairs of a name and a suggested label
  return { id, fields: { own: labels.length, unmatched: { total: unmatched.length, names } } };
}

/** Returns the `checklist` query parameter. The text is sent each time, since the server or its guide may be new. */
export async function resolveChecklistKey() {
  const { text, source, classCount, unmatched } = getChecklist();
  if (source !== "own") return source === "none" ? "none" : null;
  const { id, fields } = await matchChecklist(text);
  // The guide's classes may have changed since the checklist was set.
  const isChanged = JSON.stringify(fields) !== JSON.stringify({ own: classCount, unmatched });
  if (isChanged && getChecklist().text === text) updateChecklist(fields);
  return id;
}
