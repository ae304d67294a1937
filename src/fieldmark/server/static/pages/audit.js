// Probably mislabelled photos and near-duplicates. Decisions are applied in one batch, since each revision refits.
import { buildLink, callApi } from "../api.js";
import { DecisionStore } from "../decisions.js";
import { h, renderButton, renderError, setChildren } from "../dom.js";
import { formatCount } from "../format.js";
import { fetchRunningJob, waitForJob } from "../job.js";
import { renderDuplicateCard, renderMislabelledCard } from "./audit-cards.js";

const PAGE_SIZE = 12;
const LISTS = {
  mislabelled: { title: "Doubtful labels", renderCard: renderMislabelledCard, emptyText: "No label is in doubt." },
  duplicates: { title: "Near-duplicates", renderCard: renderDuplicateCard, emptyText: "No two photos are nearly the same." },
};

export async function showAuditPage(view, params) {
  const jobPanel = h("div", {});
  const body = h("div.stack", {});
  const activeList = params.get("list") === "duplicates" ? "duplicates" : "mislabelled";
  setChildren(view, h("h1", {}, "Audit"), jobPanel, body);

  async function watchJob(status) {
    setChildren(body);
    const finalStatus = await waitForJob(jobPanel, status);
    if (finalStatus?.state === "done") setChildren(jobPanel, h("p.note", { role: "status" }, "The guide has been changed."));
    if (finalStatus) await loadAudit();
  }

  async function loadAudit() {
    setChildren(body, h("p", { role: "status" }, "Checking every photo against the others. On a large guide, that takes half a minute."),
      h("progress", { "aria-label": "Checking" }));
    try {
      showAudit(await callApi("audit"));
    } catch (error) {
      setChildren(body, renderError(error.message), h("div.actions", {}, renderButton("Try again", loadAudit)));
    }
  }

  function showAudit(audit) {
    const decisions = new DecisionStore(audit);
    const applyBar = h("div.card.row.wrap.apply-bar", {});
    const { renderCard, emptyText } = LISTS[activeList];
    const findings = audit[activeList];
    const pageCount = Math.max(1, Math.ceil(findings.length / PAGE_SIZE));
    const page = Math.min(pageCount, Math.max(1, parseInt(params.get("page"), 10) || 1));

    async function applyDecisions() {
      const revision = decisions.toRevision();
      const removalCount = revision.remove_photos.length;
      if (removalCount && !confirm(`This removes ${formatCount(removalCount, "photo")} from the guide, and cannot be undone. Your own files stay.`)) return;
      await watchJob(await callApi("revise", revision));
    }

    function clearDecisions() {
      if (!confirm(`Forget ${formatCount(decisions.size, "decision")}?`)) return;
      decisions.clear();
      showAudit(audit);
    }

    function updateApplyBar() {
      setChildren(applyBar, h("strong", {}, formatCount(decisions.size, "decision")),
        h("div.actions", {}, renderButton("Forget", clearDecisions), renderButton("Apply", applyDecisions, "primary"))).hidden = !decisions.size;
    }

    const renderFinding = (finding) => renderCard(finding, decisions.get(finding), (decision) => {
      decisions.set(finding, decision);
      updateApplyBar();
    });
    const renderPageLink = (text, target) => (
      target >= 1 && target <= pageCount && h("a.secondary", { href: buildLink("audit", { list: activeList, page: target }) }, text));
    updateApplyBar();
    setChildren(body,
      h("div.chips", {}, Object.entries(LISTS).map(([list, { title }]) => (
        h("a.chip", { href: buildLink("audit", { list }), "aria-current": list === activeList && "page" }, `${title}: ${audit[list].length}`)))),
      h("p.muted", {}, findings.length ? `Among ${formatCount(audit.photos, "photo")}, the clearest cases first. Nothing changes until you apply your decisions.` : emptyText),
      h("ol.card-grid.audit-list", {}, findings.slice((page - 1) * PAGE_SIZE, page * PAGE_SIZE).map(renderFinding)),
      pageCount > 1 && h("div.row.wrap", {}, h("span", {}, `Page ${page} of ${pageCount}`),
        h("div.actions", {}, renderPageLink("Previous", page - 1), renderPageLink("Next", page + 1))),
      applyBar);
  }

  const status = await fetchRunningJob("revise");
  await (status ? watchJob(status) : loadAudit());
}
