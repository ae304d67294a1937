// Collects judgments. The next grid appears only after the server has stored the previous answer.
import { buildLink, buildQuery, callApi, site } from "../api.js";
import { h, renderButton, renderError, setChildren, showAlert } from "../dom.js";
import { formatCount } from "../format.js";
import { renderGrid, renderGridImage, showAndFocus } from "../grid.js";
import { createStoredValue, personName } from "../storage.js";

export async function showJudgePage(view, params) {
  const path = `survey?${buildQuery({ region: params.get("region"), whole: params.get("whole") })}`;
  let savedCount = 0;
  while (view.isConnected) {
    try {
      const [question] = await callApi(path);
      savedCount += await collectJudgment(view, question, `${formatCount(savedCount, "answer")} saved`);
    } catch (error) {
      await new Promise((retry) => setChildren(view, h("section.empty-state", {},
        renderError(error.message), renderButton("Try again", retry, "primary"),
        h("a", { href: buildLink("teach") }, "Stop teaching"))));
    }
  }
}

export async function showStudyPage(view) {
  const questions = await callApi("study/questions");
  const nextIndex = createStoredValue(`study ${site.guide_id} ${personName.get()}`, "localStorage");
  for (let index = nextIndex.get() ?? 0; index < questions.length; index += 1) {
    await collectJudgment(view, questions[index], `Grid ${index + 1} of ${questions.length}`);
    nextIndex.set(index + 1);
  }
  setChildren(view, h("section.empty-state", {}, h("h1", {}, "Thank you"),
    h("p", {}, "You have finished the study."), h("a", { href: buildLink("teach") }, "Back to teaching")));
}

/** Resolves to whether the answer was stored. It is rejected if its region has been dropped since. */
function collectJudgment(view, question, note) {
  return new Promise((resolve) => {
    const idempotencyKey = crypto.getRandomValues(new Uint32Array(4)).join("-");
    async function onAnswer(picked, seconds) {
      const errorMessage = await callApi("judgments", { question, picked, seconds, person: personName.get() || null, ticket: idempotencyKey })
        .then(() => "", (error) => (error.status === 400 ? error.message : Promise.reject(error)));
      showAlert(errorMessage);
      setChildren(view);
      resolve(!errorMessage);
    }
    const reference = renderGridImage(question.reference, question.region, "The photo to compare with");
    reference.classList.add("reference");
    showAndFocus(view, renderGrid({ question, reference, referenceName: "this one", note, onAnswer }),
      h("p", {}, h("a", { href: buildLink("teach") }, "Stop teaching")));
  });
}
