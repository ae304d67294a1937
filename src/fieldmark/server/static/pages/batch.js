// The results of many photos as a table of editable labels: one row per subject, in ascending confidence.
import { buildQuery, callApi, loadSite, site, uploadFile } from "../api.js";
import { resolveChecklistKey } from "../checklist.js";
import { NEW_CLASS, renderClassOption, renderNewClassOption, resolveTypedLabel } from "../class-select.js";
import { canAddPhotos, getSubjectBox, renderPendingNote, sendCorrection } from "../corrections.js";
import { h, renderButton, renderMessage, reportErrors, setChildren } from "../dom.js";
import {
  describeChecklistChange, formatCount, formatLabel, formatProbability, formatSubject, NO_SUBJECT, OFF_LIST, SUBJECT_LIMIT, UNKNOWN,
} from "../format.js";

const CONCURRENT_UPLOADS = 3;
const ALREADY_ADDED_STATUS = 410;
// The server is unreachable or has restarted, or the checklist or the guide has changed. The photo itself is valid.
const RETRYABLE_STATUSES = [0, 401, 409];
const MAX_CSV_REQUEST_LENGTH = 4 << 20; // characters of JSON, well within the server's limit in bytes

/** Splits `rows` into consecutive chunks that each fit one request. There is at least one chunk. */
function splitRows(rows) {
  const chunks = [[]];
  let chunkLength = 0;
  for (const row of rows) {
    const rowLength = JSON.stringify(row).length;
    if (chunkLength && chunkLength + rowLength > MAX_CSV_REQUEST_LENGTH) {
      chunks.push([]);
      chunkLength = 0;
    }
    chunks.at(-1).push(row);
    chunkLength += rowLength;
  }
  return chunks;
}

export class BatchTable {
  #photos = [];
  #sortKeys = []; // of each row, ascending
  #queue;
  #fileCount;
  #onOpen;
  #body = h("tbody", {});
  #progress = h("p.muted", { role: "status" });
  #downloadButton = renderButton("Download CSV", () => this.#downloadCsv(), "primary");
  #retryButton = renderButton("Try the rest again", () => this.#processQueue(), "secondary", { hidden: true });
  #addButton = renderButton("Add corrections to the guide", () => this.#sendCorrections(), "secondary", { hidden: true });
  #pendingNote = h("div", { hidden: true });
  #guideId = site.guide_id;
  #typedLabels = new Set();
  #lastUpdate = Promise.resolve();
  hasUnsavedChanges = false;

  /** `onOpen(file, subjectIndex)` shows the full result of a row. */
  constructor(files, onOpen) {
    [this.#queue, this.#fileCount, this.#onOpen] = [[...files.entries()], files.length, onOpen];
    const headers = ["Photo", "Name", "Chance"].map((title) => h("th", { scope: "col" }, title));
    this.element = h("section.stack", {},
      h("div.row.wrap", {}, h("div", {}, h("h1", {}, formatCount(files.length, "photo")), this.#progress),
        h("div.actions", {}, this.#retryButton, this.#addButton, this.#downloadButton)),
      this.#pendingNote,
      h("table.batch", {}, h("thead", {}, h("tr", {}, headers)), this.#body));
    reportErrors(() => this.#processQueue())();
  }

  cancelUploads() {
    this.#queue = [];
  }

  /** Shows the current number of pending photos, which other pages can change. */
  updatePendingNote() {
    setChildren(this.#pendingNote, renderPendingNote()).hidden = !site.waiting;
  }

  async #processQueue() {
    this.#retryButton.hidden = this.#downloadButton.disabled = true;
    const checklistKey = resolveChecklistKey();
    const outcomes = await Promise.allSettled(Array.from({ length: CONCURRENT_UPLOADS }, async () => this.#runWorker(await checklistKey)));
    this.#downloadButton.disabled = false;
    this.#retryButton.hidden = !this.#queue.length;
    if (this.#queue.length) throw outcomes.find((outcome) => outcome.reason).reason;
  }

  #checkGuide() {
    if (site.guide_id !== this.#guideId) throw new Error("The table belongs to another guide. Open that guide to continue.");
  }

  async #runWorker(checklist) {
    while (this.#queue.length) {
      this.#checkGuide();
      const [fileIndex, file] = this.#queue.shift();
      let response;
      try {
        response = await uploadFile(`identify?${buildQuery({ crops: 160, checklist })}`, file);
      } catch (error) {
        if (RETRYABLE_STATUSES.includes(error.status)) {
          this.#queue.unshift([fileIndex, file]);
          throw error;
        }
        response = { result: { error: error.message, subjects: [] } };
      }
      const labels = response.result.subjects.map(() => null);
      this.#addPhoto({ fileIndex, file, labels, sent: [], crops: response.crops, result: { ...response.result, photo: file.name } });
    }
  }

  /** Rows are ordered: errors, no subject, subject limit, unknown, off list, identified; then by probability. */
  #addPhoto(photo) {
    const { subjects, error } = photo.result;
    subjects.forEach(({ candidates, known, off_list: isOffList }, index) => (
      this.#insertRow(this.#renderRow(photo, index), candidates[0].probability - (!known ? 2 : isOffList ? 1 : 0))));
    if (!subjects.length && !error) {
      const cell = h("td", { colspan: 2 }, h("strong.warning", {}, NO_SUBJECT), h("span.muted", {}, photo.file.name));
      this.#insertRow(h("tr", {}, this.#renderThumbnail(photo, 0, photo.file.name), cell), -3);
    } else if (error) {
      const cell = h("td", { colspan: 2 }, h("span.muted", {}, photo.file.name), h("p.error", {}, renderMessage(error)));
      this.#insertRow(h("tr", {}, h("td", {}), cell), -Infinity);
    }
    if (photo.result.max_subjects_reached) {
      const cell = h("td", { colspan: 2 }, h("strong.warning", {}, SUBJECT_LIMIT),
        h("p.remark", {}, "Further subjects are left out."), h("span.muted", {}, photo.file.name));
      this.#insertRow(h("tr", {}, this.#renderThumbnail(photo, 0, photo.file.name), cell), -2.5);
    }
    const doneCount = this.#photos.push(photo);
    setChildren(this.#progress, doneCount < this.#fileCount ? `Looked at ${doneCount} so far…` : "The least sure come first.");
  }

  #insertRow(row, sortKey) {
    const rowIndex = this.#sortKeys.findLastIndex((other) => other <= sortKey) + 1;
    this.#sortKeys.splice(rowIndex, 0, sortKey);
    this.#body.insertBefore(row, this.#body.children[rowIndex] ?? null);
  }

  #renderThumbnail({ file, crops }, index, title) {
    const image = h("img.square", { src: crops[index].picture, alt: `Open ${title}` });
    return h("td", {}, renderButton(image, () => this.#onOpen(file, index), "unstyled"));
  }

  #renderRow(photo, index) {
    const { file, labels, result: { subjects } } = photo;
    const { known, candidates, off_list: isOffList } = subjects[index];
    const [top] = candidates;
    const subjectName = subjects.length > 1 && formatSubject(index, subjects.length);
    const title = subjectName ? `${subjectName} in ${file.name}` : file.name;
    const predictedLabel = known ? top.label : "";
    const renderProbability = () => [isOffList && h("strong.warning.flag", {}, OFF_LIST), known && formatProbability(top.probability)];
    const probabilityCell = h("td", {}, renderProbability());
    const setLabel = (label) => {
      select.value = label;
      labels[index] = label === predictedLabel ? null : label;
      setChildren(probabilityCell, labels[index] ? "Corrected" : renderProbability());
      this.hasUnsavedChanges = true;
      this.#updateAddButton();
    };
    const select = h("select", {
      "aria-label": `Name of ${title}`,
      onchange: () => {
        setLabel(select.value === NEW_CLASS ? this.#promptForLabel(select) ?? labels[index] ?? predictedLabel : select.value);
        return this.#enqueueUpdate(() => this.#updateSentCorrection(photo, index, setLabel));
      },
    }, !known && h("option", { value: "" }, UNKNOWN),
    h("optgroup", { label: known ? "Likeliest" : "Nearest" }, candidates.map(({ label }) => renderClassOption(label))), renderNewClassOption());
    // Thousands of rows with an option for every class would be slow, so the others are added lazily.
    const addOtherOptions = () => {
      const present = new Set([...select.options].map((option) => option.value));
      const allLabels = new Set([...site.labels, ...this.#listCorrections().map(({ label }) => label)]);
      const missing = [...allLabels].filter((label) => !present.has(label));
      if (missing.length) select.append(h("optgroup", { label: "Others" }, missing.map(renderClassOption)));
    };
    for (const type of ["focus", "pointerdown"]) select.addEventListener(type, addOtherOptions);
    const remarks = [!known && `Nearest is ${formatLabel(top.label)} ${formatProbability(top.probability)}`,
      isOffList && "Not on your checklist", describeChecklistChange(subjects[index])].filter(Boolean);
    return h("tr", {}, this.#renderThumbnail(photo, index, title),
      h("td", {}, select, remarks.map((remark) => h("p.remark.warning", {}, remark)),
        h("span.muted", {}, file.name), subjectName && h("span.muted", {}, subjectName)), probabilityCell);
  }

  #listCorrections() {
    return this.#photos.flatMap((photo) => photo.labels.map((label, index) => ({ photo, index, label }))).filter(({ label }) => label);
  }

  #listUnsentCorrections() {
    return this.#listCorrections().filter(({ photo, index, label }) => photo.sent[index]?.label !== label);
  }

  #updateAddButton() {
    this.#addButton.hidden = !canAddPhotos() || !this.#listUnsentCorrections().length;
  }

  /** Prompts for a label, and adds it as an option of `select`. Returns null if none is entered. */
  #promptForLabel(select) {
    const label = resolveTypedLabel(prompt("The new name") ?? "");
    if (!label) return null;
    if (![...select.options].some((option) => option.value === label)) select.append(renderClassOption(label));
    if (!site.labels.includes(label)) this.#typedLabels.add(label);
    return label;
  }

  /** Serializes changes to the pending photos, so that the server receives them in order. */
  #enqueueUpdate(update) {
    const result = this.#lastUpdate.then(update);
    this.#lastUpdate = result.catch(() => {}); // the caller reports the error
    return result;
  }

  /** Sends the current label of a row, if it is a correction. */
  async #sendRow(photo, index) {
    const label = photo.labels[index];
    if (!label) return;
    this.#checkGuide();
    const correction = { label, box: getSubjectBox(photo.result, index), isTyped: this.#typedLabels.has(label) };
    const { id } = await sendCorrection(photo.file, correction).catch((error) => {
      throw new Error(`${photo.file.name}: ${error.message}`);
    });
    photo.sent[index] = { id, label };
  }

  /** Discards or replaces the pending photo of a changed row. If it stays pending, the row reverts. */
  async #updateSentCorrection(photo, index, setLabel) {
    const sent = photo.sent[index];
    if (!sent || sent.label === photo.labels[index]) return;
    let discarded;
    try {
      this.#checkGuide();
      discarded = await callApi("additions/discard", { ids: [sent.id] });
    } catch (error) {
      if (error.status !== ALREADY_ADDED_STATUS) setLabel(sent.label);
      throw new Error(`${photo.file.name}: ${error.message}`);
    }
    // Copies of one file share one pending photo.
    for (const other of this.#photos) other.sent = other.sent.map((entry) => (entry?.id === sent.id ? null : entry));
    try {
      if (discarded.photo_count) await this.#sendRow(photo, index);
    } finally {
      await this.#reloadPendingCount();
    }
  }

  async #sendCorrections() {
    this.#addButton.disabled = true;
    try {
      for (const { photo, index } of this.#listUnsentCorrections()) await this.#enqueueUpdate(() => this.#sendRow(photo, index));
    } finally {
      this.#addButton.disabled = false;
      await this.#reloadPendingCount();
    }
  }

  async #reloadPendingCount() {
    this.#updateAddButton();
    await loadSite();
    this.updatePendingNote();
  }

  async #downloadCsv() {
    const rows = this.#photos.toSorted((a, b) => a.fileIndex - b.fileIndex).map(({ result, labels }) => ({ result, labels }));
    const hasChecklistColumns = rows.some(({ result }) => result.subjects.some((subject) => subject.without_checklist));
    const blobs = [];
    for (const chunk of splitRows(rows)) {
      blobs.push(await callApi("results.csv", { rows: chunk, verbatim: true, with_header: !blobs.length, with_checklist: hasChecklistColumns }));
    }
    const href = URL.createObjectURL(new Blob(blobs, { type: "text/csv" }));
    h("a", { href, download: "results.csv" }).click();
    this.hasUnsavedChanges = false;
  }
}
