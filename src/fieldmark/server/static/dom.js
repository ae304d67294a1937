// Element factories. Strings always become text nodes, so a label cannot inject markup.
import { ignoreWhilePending } from "./debounce.js";

const ACTIVATION_HANDLERS = ["onclick", "onsubmit"];
const ICON_PATHS = {
  identify: "M3 8h4l2-3h6l2 3h4v11H3zM12 16.5a3.500 3.500 0 1 0 0-7 3.500 3.500 0 0 0 0 7",
  ask: "M4 4h6v6H4zM14 4h6v6h-6zM4 14h6v6H4zM14 17l2 2.500 4.500-5",
  teach: "M2 9l10-5 10 5-10 5zM6 11.500V16c3 3 9 3 12 0v-4.500",
  browse: "M12 6c-2-2-6-2-9-1v13c3-1 7-1 9 1 2-2 6-2 9-1V5c-3-1-7-1-9 1v13",
  regions: "M4 9V4h5M15 4h5v5M20 15v5h-5M9 20H4v-5M10 10h4v4h-4z",
  audit: "M10 17a7 7 0 1 0 0-14 7 7 0 0 0 0 14M15 15l6 6M7 10l2.200 2.200L13 8",
  new: "M3 5h7l2 2h9v12H3zM12 10v6M9 13h6",
  directory: "M3 5h7l2 2h9v12H3z",
};

function initializeElement(element, properties, children) {
  for (const [name, value] of Object.entries(properties ?? {})) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), reportErrors(ACTIVATION_HANDLERS.includes(name) ? ignoreWhilePending(value) : value));
    else if (name === "style") Object.assign(element.style, value);
    else if (value !== false && value != null) element.setAttribute(name, value === true ? "" : value);
  }
  return setChildren(element, ...children);
}

/** Creates an HTML element, hyperscript style. `selector` is a tag name with optional classes, as in "div.card.wide". */
export function h(selector, properties, ...children) {
  const [tagName, ...classNames] = selector.split(".");
  const element = document.createElement(tagName);
  if (classNames.length) element.classList.add(...classNames);
  return initializeElement(element, properties, children);
}

/** Creates an SVG element. */
export function svg(tagName, properties, ...children) {
  return initializeElement(document.createElementNS("http://www.w3.org/2000/svg", tagName), properties, children);
}

/** Replaces the children of `element`, and returns it. Arrays are flattened; false, null and undefined are skipped. */
export function setChildren(element, ...children) {
  element.replaceChildren(...children.flat(Infinity).filter((child) => child !== false && child != null));
  return element;
}

export function renderIcon(name) {
  return svg("svg", { class: "icon", viewBox: "0 0 24 24", "aria-hidden": "true" },
    svg("path", { d: ICON_PATHS[name] }));
}

export function renderButton(content, onclick, variant = "secondary", properties = {}) {
  return h(`button.${variant}`, { type: "button", onclick, ...properties }, content);
}

export function renderField(caption, control) {
  return h("label.field", {}, h("span", {}, caption), control);
}

/** `options` are pairs of a value and its text. `onchange` receives the new value. */
export function renderSelect(options, selectedValue, onchange) {
  return h("select", { onchange: (event) => onchange(event.target.value) },
    options.map(([value, text]) => h("option", { value, selected: value === selectedValue }, text)));
}

export function renderTable(headers, rows) {
  return h("div.scroll", { tabindex: 0 }, h("table", {},
    h("thead", {}, h("tr", {}, headers.map((header) => h("th", { scope: "col" }, header)))),
    h("tbody", {}, rows.map((row) => h("tr", {}, row.map((cell) => h("td", {}, cell)))))));
}

export function renderBar(fraction, isNegative = false) {
  return h(isNegative ? "span.bar.negative" : "span.bar", { "aria-hidden": "true" }, h("span", { style: { width: `${100 * fraction}%` } }));
}

/** Returns the nodes of a server message, in which backticks delimit code. */
export function renderMessage(message) {
  return message.split(/`([^`]+)`/).map((text, index) => (index % 2 ? h("code", {}, text) : text));
}

export function renderError(message, properties = { role: "alert" }) {
  return h("p.note.error", properties, renderMessage(message));
}

/** Shows a message until it is dismissed or the page changes. An empty `message` clears it. */
export function showAlert(message) {
  setChildren(document.querySelector("#alert"),
    message ? [h("span", {}, renderMessage(message)), renderButton("Close", () => showAlert(""))] : []);
}

/** Wraps `action` so that its errors are shown in the alert. */
export function reportErrors(action) {
  return async (...args) => {
    try {
      await action(...args);
    } catch (error) {
      showAlert(error.message);
    }
  };
}
