// The owner's forms to rename, merge or remove a class.
import { buildLink, callApi, site } from "../api.js";
import { renderClassSelect } from "../class-select.js";
import { h, renderButton, renderField } from "../dom.js";
import { formatClassSize, formatLabel } from "../format.js";
import { waitForJob } from "../job.js";

export function renderClassEditor(label) {
  const jobPanel = h("div", {});
  const nameInput = h("input", { value: label, maxlength: 255, required: true });
  const targetSelect = renderClassSelect("Choose a kind…", site.labels.filter((other) => other !== label), { required: true });
  const sizeText = formatClassSize(site.guide.classes[label]);

  async function applyRevision(revision, redirectUrl) {
    const status = await callApi("revise", revision);
    forms.hidden = true;
    const finalStatus = await waitForJob(jobPanel, status);
    forms.hidden = false;
    if (finalStatus?.state === "done") location.replace(redirectUrl);
  }

  function renameClass(event) {
    event.preventDefault();
    const newLabel = nameInput.value.trim();
    return newLabel !== label && applyRevision({ rename: { [label]: newLabel } }, buildLink("class", { label: newLabel }));
  }

  function mergeClass(event) {
    event.preventDefault();
    const target = targetSelect.value;
    return confirm(`Move the ${sizeText} of “${formatLabel(label)}” into “${formatLabel(target)}”? The two cannot be parted again.`)
      && applyRevision({ merge: { [label]: target } }, buildLink("class", { label: target }));
  }

  function removeClass() {
    return confirm(`Remove “${formatLabel(label)}” and its ${sizeText} from the guide? This cannot be undone. Your own files stay.`)
      && applyRevision({ remove: [label] }, buildLink("browse"));
  }

  const forms = h("div.stack", {},
    h("form.actions.align-end", { onsubmit: renameClass }, renderField("Name", nameInput), h("button.secondary", {}, "Rename")),
    site.labels.length > 1 && [
      h("form.actions.align-end", { onsubmit: mergeClass }, renderField("Merge into", targetSelect), h("button.secondary", {}, "Merge")),
      h("div.actions", {}, renderButton("Remove this kind", removeClass, "secondary.error"))]);
  return h("details.editor", {}, h("summary", {}, "Rename, merge or remove"), jobPanel, forms);
}
