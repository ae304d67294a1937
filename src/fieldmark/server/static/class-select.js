// Controls that select one of the guide's classes, or name a new one.
import { site } from "./api.js";
import { h } from "./dom.js";
import { formatLabel } from "./format.js";

export const NEW_CLASS = "\n"; // sentinel: no label can contain a line break

export const renderClassOption = (label) => h("option", { value: label }, formatLabel(label));
export const renderNewClassOption = () => h("option", { value: NEW_CLASS }, "A new name…");

/** Returns the label whose value or display name equals `text`, ignoring case, or else the trimmed `text`. */
export function resolveTypedLabel(text) {
  const typedName = text.trim();
  const isMatch = (name) => name.toLowerCase() === typedName.toLowerCase();
  return site.labels.find(isMatch) ?? site.labels.find((label) => isMatch(formatLabel(label))) ?? typedName;
}

/** Returns a `select` whose value is empty until a class is selected. */
export function renderClassSelect(placeholder, labels, properties = {}) {
  return h("select", properties, h("option", { value: "" }, placeholder), labels.map(renderClassOption));
}
