// JSON values in Web Storage.
import { site } from "./api.js";

const guideValues = new Map(); // by storage key

/** Returns `{ get, set }` for a value that survives a reload, unless storage is disabled. */
export function createStoredValue(key, storageName = "sessionStorage") {
  let value = null;
  try {
    value = JSON.parse(window[storageName].getItem(key));
  } catch {
    // Storage is disabled, so the value is held in memory only.
  }
  return {
    get: () => value,
    set(newValue) {
      value = newValue;
      try {
        window[storageName].setItem(key, JSON.stringify(newValue));
      } catch {
        // As above.
      }
    },
  };
}

/** Returns the value `name` in localStorage, scoped to the open guide. */
export function getGuideValue(name) {
  const key = `${name} ${site.guide_id}`;
  if (!guideValues.has(key)) guideValues.set(key, createStoredValue(key, "localStorage"));
  return guideValues.get(key);
}

export const personName = createStoredValue("person", "localStorage");

// Applies writes from other tabs.
addEventListener("storage", ({ key, newValue }) => guideValues.get(key)?.set(JSON.parse(newValue)));
