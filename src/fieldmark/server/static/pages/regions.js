// The guide's regions, which the owner can rename and drop.
import { buildLink, callApi, loadSite, site } from "../api.js";
import { h, renderButton, setChildren, showAlert } from "../dom.js";
import { renderThumbnails } from "../images.js";
import { fetchRunningJob, waitForJob } from "../job.js";

export async function showRegionsPage(view) {
  const jobPanel = h("div", {});
  const editors = new Map(); // by region name; reused on each render, which preserves typed names

  async function watchJob(status) {
    scrollTo(0, 0);
    if ((await waitForJob(jobPanel, status))?.state === "done") await reloadRegions();
  }

  async function dropRegion(region) {
    const warning = region.close_up ? " It has the close-up view, so names will get less accurate." : "";
    if (!confirm(`Drop “${region.name}”?${warning} Only a new build brings it back.`)) return;
    await watchJob(await callApi("regions/drop", { region: region.name }));
  }

  function renderEditor(region) {
    const input = h("input", { value: region.name, maxlength: 60, required: true, "aria-label": `New name for ${region.name}` });
    async function onsubmit(event) {
      event.preventDefault();
      await callApi("regions/rename", { region: region.name, name: input.value });
      editors.delete(region.name);
      showAlert("");
      await loadSite();
      await reloadRegions();
    }
    return h("form.actions", { onsubmit }, input,
      h("button.secondary", { "aria-label": `Rename ${region.name}` }, "Rename"),
      renderButton("Drop", () => dropRegion(region), "secondary.error", { "aria-label": `Drop ${region.name}` }));
  }

  function getEditor(region) {
    if (!editors.has(region.name)) editors.set(region.name, renderEditor(region));
    return editors.get(region.name);
  }

  async function reloadRegions() {
    const regions = await callApi("regions");
    const focusedElement = document.activeElement;
    setChildren(view, h("h1", {}, "Regions"),
      h("p", {}, !regions.length ? "This guide has no regions. A build finds some in six or more photos whose subjects do not fill the frame."
        : `These parts recur across the guide’s photos.${site.owner ? " Give each a plain name, because questions use it." : ""}`),
      jobPanel,
      h("ul.stack", {}, regions.map((region) => h("li.card.region", {},
        h("div.stack", {},
          h("div", {}, h("h2", {}, region.name), h("p.muted", {},
            `In ${Math.round(100 * region.share)}% of photos`, region.from_keypoints && " · from keypoints",
            region.close_up && " · gets the close-up", " · ",
            h("a", { href: buildLink("map", { region: region.name }) }, "map"))),
          site.owner && getEditor(region)),
        renderThumbnails(region.examples, 160)))));
    focusedElement?.focus({ preventScroll: true });
  }

  await reloadRegions();
  const status = site.owner && await fetchRunningJob("drop");
  if (status) await watchJob(status);
}
