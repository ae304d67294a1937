// The Identify page, which accepts photos by drag and drop, paste, the camera or a file dialog.
import { buildLink, buildQuery, loadSite, site, uploadFile } from "../api.js";
import { resolveChecklistKey } from "../checklist.js";
import { renderPendingElsewhere, renderPendingNote } from "../corrections.js";
import { h, renderButton, renderError, renderIcon, reportErrors, setChildren } from "../dom.js";
import { formatCount } from "../format.js";
import { BatchTable } from "./batch.js";
import { startInterview } from "./interview.js";
import { renderResult } from "./result.js";

const states = new Map(); // by guide id; kept across navigations

function getState() {
  if (!states.has(site.guide_id)) {
    // `single` is the file and subject in `container`, unless that shows the table.
    states.set(site.guide_id, { container: h("div.stack", {}), batch: null, requestId: 0, single: null, isStale: false });
  }
  return states.get(site.guide_id);
}

export function showIdentifyPage(view) {
  const { container, batch, requestId, single, isStale } = getState();
  setChildren(view, renderPendingElsewhere(), container);
  batch?.updatePendingNote();
  if (!requestId) setChildren(container, renderStartScreen());
  else if (single && (isStale || single.edition !== site.edition)) return showSingleResult(single.file, single.subjectIndex);
}

function renderFileButton(text, variant, properties) {
  const input = h("input", {
    type: "file", accept: ["image/*", ...site.suffixes].join(","), hidden: true, ...properties,
    onchange() {
      const files = [...input.files];
      input.value = "";
      return identifyFiles(files);
    },
  });
  return [renderButton(text, () => input.click(), variant), input];
}

function renderFileButtons(variant) {
  return h("div.actions", {},
    renderFileButton("Take a photo", `${variant}.touch-only`, { capture: "environment", accept: "image/*" }),
    renderFileButton("Choose photos", variant, { multiple: true }));
}

function renderStartScreen() {
  return h("section.empty-state", {},
    renderIcon("identify"),
    h("h1", {}, "What did you see?"),
    h("p", {}, h("span.mouse-only", {}, "Drop or paste one photo or many. "),
      `This guide knows ${formatCount(site.labels.length, "kind")}.`),
    renderFileButtons("primary"),
    site.guide.has_photos && renderButton("I have no photo", () => startInterview()),
    h("p.muted", {}, "Your photos are not kept."),
    site.waiting > 0 && renderPendingNote());
}

async function identifyFiles(files) {
  if (!files.length || !site.guide) return;
  if (files.length > site.batch_photos) {
    throw new Error(`That is over ${formatCount(site.batch_photos, "photo")}. Use “fieldmark identify” for so many.`);
  }
  await loadSite(); // another tab may have opened another guide
  const state = getState();
  if (state.batch?.hasUnsavedChanges && !confirm("Leave this table? Its corrections have not been downloaded.")) return;
  location.hash = buildLink("identify");
  state.batch?.cancelUploads();
  state.batch = files.length > 1 ? new BatchTable(files, showSingleResult) : null;
  await (state.batch ? showBatch() : showSingleResult(files[0]));
}

function showBatch() {
  const state = getState();
  state.requestId += 1;
  state.single = null;
  setChildren(state.container, state.batch.element, renderFileButtons("secondary"));
}

async function showSingleResult(file, subjectIndex = 0) {
  const state = getState();
  const { container, batch } = state;
  const requestId = ++state.requestId;
  state.single = null;
  state.isStale = false;
  const navigation = batch ? h("div.actions", {}, renderButton("Back to the table", showBatch)) : renderFileButtons("secondary");
  setChildren(container, h("section.empty-state", {}, h("h1", { role: "status" }, "Looking…"), h("progress", { "aria-label": "Looking" })));
  let content;
  try {
    const params = { explain: true, preview: 1000, crops: 480, checklist: await resolveChecklistKey() };
    const [response] = await Promise.all([uploadFile(`identify?${buildQuery(params)}`, file), loadSite()]);
    content = renderResult(response, file, navigation, subjectIndex < response.result.subjects.length ? subjectIndex : 0);
  } catch (error) {
    content = h("section.empty-state", {}, h("h1", {}, file.name), renderError(error.message), navigation);
  }
  if (requestId !== state.requestId) return;
  state.single = { file, subjectIndex, edition: site.edition };
  if (state !== getState()) {
    state.isStale = true; // identify it again when its guide is reopened
    return;
  }
  setChildren(container, content).querySelector("h1").focus({ preventScroll: true });
  scrollTo(0, 0);
}

addEventListener("checklist", () => { getState().isStale = true; });
// Spreadsheets put an image of the copied cells on the clipboard too.
addEventListener("paste", reportErrors((event) => event.target.tagName !== "TEXTAREA" && identifyFiles([...event.clipboardData.files])));
addEventListener("dragover", (event) => event.preventDefault());
addEventListener("drop", reportErrors((event) => {
  event.preventDefault();
  return identifyFiles([...event.dataTransfer.files]);
}));
// An image that is dragged within the page is not an upload.
addEventListener("dragstart", (event) => event.target.tagName === "IMG" && event.preventDefault());
addEventListener("beforeunload", (event) => [...states.values()].some(({ batch }) => batch?.hasUnsavedChanges) && event.preventDefault());
