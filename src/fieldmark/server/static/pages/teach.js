// The Teach page: judgment coverage, the study's results, and fitting the similarity models.
import { buildLink, callApi, site } from "../api.js";
import { h, renderBar, renderButton, renderField, renderSelect, renderTable, setChildren } from "../dom.js";
import { formatCount, formatPart, formatPercent } from "../format.js";
import { waitForJob } from "../job.js";
import { personName } from "../storage.js";

export async function showTeachPage(view) {
  const coverage = await callApi("coverage");
  const judgmentCount = coverage.reduce((sum, { judgments }) => sum + judgments, 0);
  const regionOptions = coverage.map(({ region }) => [buildLink("judge", region == null ? { whole: true } : { region }), formatPart(region)]);
  let judgeUrl = buildLink("judge");
  const nameInput = h("input", {
    value: personName.get(), maxlength: 200, autocomplete: "nickname", required: true,
    oninput: () => personName.set(nameInput.value.trim()),
  });
  const navigateIfValid = (url) => nameInput.reportValidity() && (location.hash = url);
  const learnPanel = h("section.stack", {});
  setChildren(view, h("div.columns", {},
    h("div.stack", {},
      h("h1", {}, "Teach this guide"),
      h("p", {}, "Say which photos look alike to you, and the guide will ask better questions. Several people can teach at once."),
      h("form.card.stack", { onsubmit(event) { event.preventDefault(); navigateIfValid(judgeUrl); } },
        renderField("Your name or initials", nameInput),
        renderField("Compare", renderSelect([[judgeUrl, "A mix of everything"], ...regionOptions], judgeUrl, (url) => { judgeUrl = url; })),
        h("div.actions", {}, h("button.primary", {}, "Start"),
          coverage.length > 1 && renderButton("Take the study", () => navigateIfValid(buildLink("study")))),
        coverage.length > 1 && h("p.muted", {}, "The study gives everyone the same grids, to see how well people agree.")),
      learnPanel),
    h("section.stack", {}, h("h2", {}, `${formatCount(judgmentCount, "judgment")} so far`),
      renderTable(["Region", "Judgments", "People", "Photos judged"], coverage.map((row) => [
        formatPart(row.region), row.judgments.toLocaleString("en"), `${row.people}`,
        [`${row.references} of ${row.photos}`, renderBar(row.references / Math.max(row.photos, 1))],
      ])),
      judgmentCount > 0 && renderStudyResults())));
  if (site.owner) await showLearnPanel(learnPanel, judgmentCount, await callApi("job"));
}

async function showLearnPanel(container, judgmentCount, status) {
  const jobPanel = h("div.stack", {});
  const startButton = renderButton("Learn from the judgments", async () => (
    showLearnPanel(container, judgmentCount, await callApi("learn", {}))), "primary", { disabled: !judgmentCount });
  setChildren(container, h("h2", {}, "Learn"), h("div.actions", {}, startButton), jobPanel);
  if (status?.kind !== "learn") return;
  startButton.disabled = true;
  const { lesson: report } = await waitForJob(jobPanel, status) ?? {};
  startButton.disabled = false;
  if (!report) return;
  setChildren(jobPanel,
    renderTable(["Region", "Before", "After", "Outcome"], report.regions.map((row) => [
      formatPart(row.region), formatPercent(row.before), formatPercent(row.after),
      row.replaced ? "Improved" : row.method ? "Kept as it was" : "Too few judgments",
    ])),
    h("p.muted", {}, "How often the guide agrees with judgments that it did not learn from. Guessing gives 50%."));
}

function renderStudyResults() {
  const body = h("div.stack", {});
  async function loadResults() {
    const { by_region: byRegion, whole, same_pick: samePickRate } = await callApi("study");
    const buildRow = (title, formatCell) => [title, formatCell(byRegion), formatCell(whole)];
    setChildren(body, renderTable(["Figure", "By region", "Whole subject"], [
      buildRow("Grids that three people answered", (condition) => `${condition.grids.length}`),
      buildRow("People who pick the same photo", (condition) => formatPercent(condition.agreement)),
      buildRow("Timed answers to the study’s grids", (condition) => `${condition.timed_answer_count}`),
      buildRow("Seconds for an answer", (condition) => condition.seconds?.toFixed(1) ?? "no data"),
    ]), h("p", {}, `Same pick by region and whole: ${formatPercent(samePickRate)}`));
  }
  return h("details", { ontoggle: (event) => event.target.open && loadResults() }, h("summary", {}, "Results of the study"), body);
}
