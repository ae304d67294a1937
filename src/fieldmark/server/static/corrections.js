// Uploads the owner's corrected photos to the server's queue of pending additions.
import { buildLink, buildQuery, loadSite, openGuide, site, uploadFile } from "./api.js";
import { NEW_CLASS, renderClassSelect, renderNewClassOption, resolveTypedLabel } from "./class-select.js";
import { h, renderButton, renderField, setChildren } from "./dom.js";
import { formatCount, formatLabel } from "./format.js";

export const canAddPhotos = () => site.owner && site.guide.has_photos;

/** Returns the box of subject `index`, or null if the photo has no other subject. */
export const getSubjectBox = ({ subjects }, index) => (subjects.length > 1 ? subjects[index].box : null);

/** Queues a photo. Only a label that the user typed may create a class: any other may be a former name. */
export function sendCorrection(file, { label, box, isTyped = false }) {
  const params = { label, new: isTyped, name: file.name, box: box?.join(",") };
  return uploadFile(`additions?${buildQuery(params)}`, file);
}

export function renderPendingNote(prefix) {
  return h("p.note", { role: "status" }, prefix,
    `${formatCount(site.waiting, "photo waits", "photos wait")} to join the guide. `,
    h("a", { href: buildLink("additions") }, "Review and add"));
}

/** Returns a note for each other guide that has pending photos. */
export function renderPendingElsewhere() {
  return site.pending_elsewhere.map(({ guide_name: guideName, guide_path: path, photo_count: photoCount }) => (
    h("div.note.row.wrap", {},
      h("p", {}, `${formatCount(photoCount, "photo waits", "photos wait")} to join another guide, “${guideName}”, until fieldmark stops.`),
      renderButton("Open that guide", () => openGuide(path, "additions"), "secondary", { title: path }))));
}

/** Queues a photo, and renders a confirmation into `container`. */
export async function submitCorrection(container, file, correction) {
  await sendCorrection(file, correction);
  await loadSite();
  setChildren(container, renderPendingNote(`Noted as ${formatLabel(correction.label)}. `));
}

export function renderCorrectionForm(file, box) {
  const nameInput = h("input", { maxlength: 255 });
  const nameField = renderField("New name", nameInput);
  const confirmation = h("div", {});
  const classSelect = renderClassSelect("Choose a kind…", site.labels, { required: true, onchange });
  classSelect.firstChild.after(renderNewClassOption());

  function onchange() {
    nameInput.required = classSelect.value === NEW_CLASS;
    nameField.hidden = !nameInput.required;
  }

  function onsubmit(event) {
    event.preventDefault();
    const isTyped = nameInput.required;
    return submitCorrection(confirmation, file, { label: isTyped ? resolveTypedLabel(nameInput.value) : classSelect.value, box, isTyped });
  }

  onchange();
  return h("details", {}, h("summary", {}, "Know what it is? Add it to the guide"),
    h("form.stack", { onsubmit }, renderField("It is", classSelect), nameField,
      h("div.actions", {}, h("button.secondary", {}, "Add this photo")), confirmation));
}
