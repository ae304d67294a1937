// The Ask page. The server holds the interview and sessionStorage holds its photo, so it survives a reload.
import { buildLink, buildQuery, callApi, getExamples, navigateTo, uploadFile } from "../api.js";
import { resolveChecklistKey } from "../checklist.js";
import { canAddPhotos, submitCorrection } from "../corrections.js";
import { h, renderButton, renderIcon, setChildren, showAlert } from "../dom.js";
import { formatCount, formatLabel, formatProbability, OFF_LIST } from "../format.js";
import { renderGrid, showAndFocus } from "../grid.js";
import { renderCandidate, renderClassLink, renderThumbnails } from "../images.js";
import { createStoredValue, personName } from "../storage.js";
import { renderReference } from "../user-photo.js";

const MAX_CANDIDATES = 5;
const ENDED_STATUSES = [404, 410]; // the session has expired, or cannot be resumed on the changed guide
const session = createStoredValue("interview");
let upload = null; // the file and its subject's box, which do not survive a reload

/** Starts from `file`, or from no photo. `reference` and `box` identify the subject. */
export async function startInterview(file, reference = null, box = null) {
  const path = `interviews?${buildQuery({ subject: reference?.index, checklist: await resolveChecklistKey() })}`;
  const state = await (file ? uploadFile(path, file) : callApi(path, new Blob()));
  upload = file && { file, box };
  session.set({ id: state.id, reference, confirmedLabel: null, savedCount: null });
  navigateTo("ask");
}

export async function showInterviewPage(view) {
  if (!session.get()) return showStartScreen(view);
  try {
    showState(view, await callApi(`interviews/${session.get().id}`));
  } catch (error) {
    handleSessionError(view, error);
  }
}

function handleSessionError(view, error) {
  if (!ENDED_STATUSES.includes(error.status)) throw error;
  showStartScreen(view);
  showAlert(error.message);
}

function showStartScreen(view) {
  session.set(null);
  setChildren(view, h("section.empty-state", {}, renderIcon("ask"),
    h("h1", {}, "Seen it, but no photo?"),
    h("p", {}, "Pick the pictures that look most like what you saw. A few rounds narrow it down."),
    h("div.actions", {}, renderButton("I have no photo", () => startInterview(), "primary")),
    h("a", { href: buildLink("identify") }, "Start from a photo")));
}

function showState(view, state) {
  const { reference, confirmedLabel } = session.get();
  const updateSession = (fields) => {
    session.set({ ...session.get(), ...fields });
    showState(view, state);
    scrollTo(0, 0);
  };
  const referenceImage = reference && renderReference(reference);
  if (confirmedLabel) return showAndFocus(view, renderConfirmation(view, state, referenceImage, updateSession));

  async function sendStep(action, fields) {
    const path = `interviews/${state.id}`;
    try {
      const nextState = await callApi(`${path}/${action}`, { revision: state.revision, ...fields })
        .catch((error) => (error.status === 409 ? callApi(path) : Promise.reject(error)));
      showAlert("");
      showState(view, nextState);
    } catch (error) {
      handleSessionError(view, error);
    }
  }

  const [top] = state.candidates;
  const renderConfirmButton = (label, variant) => (
    renderButton("That’s it", () => updateSession({ confirmedLabel: label }), variant, { "aria-label": `That’s it: ${formatLabel(label)}` }));
  // Without a photo, the posterior is uniform until a tile is picked.
  const isUniform = state.candidates.length > 1 && top.probability < 1.001 * state.candidates.at(-1).probability;
  const hasEvidence = reference || !isUniform;
  const candidates = state.candidates.slice(0, MAX_CANDIDATES);
  const ruleOutButtons = candidates.map(({ label }) => (
    renderButton("Not this one", () => sendStep("rule-out", { label }), "secondary", { "aria-label": `Not this one: ${formatLabel(label)}` })));
  showAndFocus(view,
    state.off_list && h("p.note", {}, h("strong.warning", {}, `${OFF_LIST}: `), `${formatLabel(top.label)} is not on your checklist.`),
    state.done && hasEvidence && h("section.card.prediction", { role: "status" },
      h("p", {}, "Most likely ", h("strong", {}, formatLabel(top.label)), `, at ${formatProbability(top.probability)}. `,
        h("span.muted", {}, "More questions would add little.")),
      renderConfirmButton(top.label, "primary")),
    h("div.interview", {},
      renderGrid({
        question: state.question,
        reference: referenceImage,
        referenceName: reference ? "yours" : "what you saw",
        note: `Question ${state.asked + 1}`,
        onAnswer: (picked, seconds) => sendStep("answer", { picked, seconds }),
        onUndo: state.asked + state.ruled_out.length > 0 ? () => sendStep("undo") : null,
        linkedButtons: ruleOutButtons,
      }),
      h("section.stack", {}, h("h2", {}, "Candidates"),
        !hasEvidence && h("p.muted", {}, "Every kind is as likely until you pick a photo."),
        hasEvidence && h("ol.candidates", {}, candidates.map((candidate, index) => (
          renderCandidate(candidate, ruleOutButtons[index], renderConfirmButton(candidate.label, "secondary"))))),
        state.ruled_out.length > 0 && h("p.muted", {}, `Ruled out: ${state.ruled_out.map(formatLabel).join(", ")}`),
        h("div.actions", {}, renderButton("Start again", () => showStartScreen(view))))));
}

function renderAddPhoto(label) {
  if (!upload) return h("p.muted", {}, "To add this photo to the guide, identify it again. The page has been reloaded since.");
  const container = h("div", {});
  return setChildren(container,
    renderButton("Add this photo to the guide", () => submitCorrection(container, upload.file, { label, box: upload.box })));
}

function renderConfirmation(view, state, referenceImage, updateSession) {
  const { confirmedLabel: label, savedCount } = session.get();
  async function saveJudgments() {
    const { judgments } = await callApi(`interviews/${state.id}/judgments`, { label, person: personName.get() || null });
    updateSession({ savedCount: judgments });
  }
  return h("section.narrow.stack", {},
    h("div", {}, h("p.overline", {}, "You chose"), h("h1", { tabindex: -1 }, formatLabel(label))),
    referenceImage, renderThumbnails(getExamples(label), 320), renderClassLink(label, "More photos and look-alikes"),
    savedCount != null && h("p.note", { role: "status" }, `Saved ${formatCount(savedCount, "answer")}. Thank you.`),
    savedCount == null && state.asked > 0 && h("div.card.stack", {},
      h("p", {}, "If you are sure, your answers can teach this guide. Only your picks are saved, never your photo."),
      h("div.actions", {}, renderButton("Save my answers", saveJudgments, "primary"))),
    referenceImage && canAddPhotos() && renderAddPhoto(label),
    h("div.actions", {}, savedCount == null && renderButton("Back", () => updateSession({ confirmedLabel: null })),
      renderButton("Start again", () => showStartScreen(view))));
}
