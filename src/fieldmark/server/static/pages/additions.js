// The queue of corrected photos that have not been added to the guide yet.
import { buildLink, callApi, loadSite, site } from "../api.js";
import { renderPendingElsewhere } from "../corrections.js";
import { h, renderButton, setChildren } from "../dom.js";
import { formatCount, formatLabel } from "../format.js";
import { fetchRunningJob, renderJobLog, waitForJob } from "../job.js";

export async function showAdditionsPage(view) {
  const jobPanel = h("div.stack", {});
  const list = h("div.stack", {});
  setChildren(view, h("h1", {}, "Add to the guide"), jobPanel, list, renderPendingElsewhere());

  async function watchJob(status) {
    list.hidden = true;
    const finalStatus = await waitForJob(jobPanel, status);
    list.hidden = false;
    if (finalStatus?.state === "done") {
      setChildren(jobPanel, h("div.card.stack", {},
        h("h2", {}, `The guide now has ${formatCount(site.guide.photos, "photo")}`), renderJobLog(finalStatus)));
    }
    await reloadList();
  }

  async function discardPhotos(ids) {
    await callApi("additions/discard", { ids }).finally(() => Promise.all([loadSite(), reloadList()]));
  }

  function renderPendingPhoto({ id, label, file_name: fileName, picture }) {
    return h("li.pending-photo", {}, h("img.square", { src: picture, alt: "" }),
      h("strong", {}, formatLabel(label)), !site.labels.includes(label) && h("span.warning", {}, "New kind"), h("span.muted", {}, fileName),
      renderButton("Leave out", () => discardPhotos([id]), "secondary", { "aria-label": `Leave out ${fileName}` }));
  }

  async function reloadList() {
    const photos = await callApi("additions");
    const countText = formatCount(photos.length, "photo");
    setChildren(list, !photos.length ? h("p", {}, "No photo is waiting. ", h("a", { href: buildLink("identify") }, "Identify some"), ", and correct their names.") : [
      h("p", {}, "The guide keeps a reduced copy of each, which everyone who uses it can see. They wait only until fieldmark stops."),
      h("div.actions", {}, renderButton(`Add ${countText}`, async () => watchJob(await callApi("additions/apply", {})), "primary"),
        renderButton("Leave all out", () => confirm(`Leave out ${countText}?`) && discardPhotos(photos.map((photo) => photo.id)))),
      h("ul.gallery", {}, photos.map(renderPendingPhoto))]);
  }

  const status = await fetchRunningJob("add");
  await (status ? watchJob(status) : reloadList());
}
