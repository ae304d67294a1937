// The form that sets the checklist: the classes expected at a location or in a season.
import { buildLink, callApi, site } from "../api.js";
import { getChecklist, matchChecklist, updateChecklist } from "../checklist.js";
import { h, renderButton, renderError, renderField, setChildren } from "../dom.js";
import { formatCount, formatLabel } from "../format.js";

const TOO_LARGE_MESSAGE = "That is too large for a checklist. Choose it as a file, or give each name once.";

function renderUnmatched({ total, names }) {
  const descriptions = names.map(([name, suggestion]) => (suggestion ? `${name} (did you mean ${formatLabel(suggestion)}?)` : name));
  const suffix = total > names.length ? `, and ${(total - names.length).toLocaleString("en")} more` : "";
  return h("details", { open: total <= 20 || names[0][1] != null },
    h("summary", {}, `Ignored: ${formatCount(total, "name")} that this guide lacks`),
    h("p", { style: { overflowWrap: "anywhere" } }, descriptions.join(", "), suffix));
}

export function showChecklistPage(view) {
  const textarea = h("textarea", { rows: 10, spellcheck: "false", autocapitalize: "off" }, getChecklist().text);
  const statusLine = h("p", { role: "status", tabindex: -1 });
  const unmatchedPanel = h("div", {});
  const actions = h("div.actions", {});
  const errorPanel = h("div", { role: "alert" });
  const fileInput = h("input", { type: "file", accept: ".txt,.csv,.tsv,text/*", hidden: true, onchange: loadFile });

  function saveFields(fields) {
    updateChecklist(fields);
    setChildren(errorPanel);
    updateStatus();
    statusLine.focus();
  }

  function updateStatus() {
    const { source, classCount, unmatched } = getChecklist();
    setChildren(statusLine, h("strong", {}, source === "none" ? "Off. " : "On. "), source === "none" ? "Every kind is expected."
      : `${source === "own" ? "Your" : "This server’s"} checklist has ${formatCount(classCount, "kind")}.`);
    setChildren(unmatchedPanel, unmatched?.total > 0 && renderUnmatched(unmatched)).hidden = !unmatched?.total;
    setChildren(actions, source !== "none" && renderButton("Turn it off", () => saveFields({ use: "none" })),
      site.checklist && source !== "server" && renderButton("Use this server’s", () => saveFields({ use: "server" })),
      h("a.secondary", { href: buildLink("identify") }, "Identify a photo"));
  }

  async function applyChecklist(readText) {
    try {
      textarea.value = await readText();
      const { fields } = await matchChecklist(textarea.value);
      saveFields({ text: textarea.value, use: "own", ...fields });
    } catch (error) {
      setChildren(errorPanel, renderError(error.status === 413 ? TOO_LARGE_MESSAGE : error.message, {}));
    }
  }

  // The server decodes the file, and reduces an export to its names.
  function loadFile() {
    const content = new Blob([fileInput.files[0]], { type: "application/octet-stream" });
    fileInput.value = "";
    return applyChecklist(async () => (await callApi("checklists/text", content)).text);
  }

  function clearChecklist() {
    textarea.value = "";
    saveFields({ text: "", own: 0, unmatched: null, ...getChecklist().source === "own" && { use: "server" } });
  }

  updateStatus();
  setChildren(view, h("div.narrow.stack", {}, h("h1", {}, "Checklist"),
    h("p", {}, "List the kinds that occur where and when you looked, or choose an eBird export. Close calls then go to those kinds, and one that clearly is something else is flagged."),
    h("div.card.stack", {}, statusLine, unmatchedPanel, actions),
    h("form.stack", { onsubmit(event) { event.preventDefault(); return applyChecklist(() => textarea.value); } },
      renderField("One name on each line, or a name, a comma and how common it is", textarea), errorPanel,
      h("div.actions", {}, h("button.primary", {}, "Use this checklist"),
        renderButton("Choose a file", () => fileInput.click()), fileInput, renderButton("Clear", clearChecklist))),
    h("p.muted", {}, "It is kept in this browser, and changes nothing for anybody else."),
    site.checklist && h("details", {}, h("summary", {}, "This server’s checklist"),
      h("p", {}, site.checklist.map(formatLabel).join(", ")))));
}
