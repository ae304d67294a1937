// Selects a directory on the server, and builds a guide from it or opens it as a guide.
import { buildLink, buildQuery, callApi, openGuide, site } from "../api.js";
import { renderPendingElsewhere } from "../corrections.js";
import { h, renderButton, renderField, renderIcon, renderSelect, setChildren, showAlert } from "../dom.js";
import { formatCount } from "../format.js";
import { fetchRunningJob, renderJobLog, waitForJob } from "../job.js";

export async function showNewGuidePage(view) {
  const jobPanel = h("div.stack", {});
  const { element: picker, enterDirectory } = createDirectoryPicker(watchJob);
  const packagedGuides = h("div.stack", { hidden: !site.packaged.length }, site.packaged.map(renderPackagedGuide));
  setChildren(view, h("div.narrow.stack", {}, h("h1", {}, "New guide"), renderPendingElsewhere(), jobPanel, packagedGuides, picker));

  async function watchJob(status) {
    picker.hidden = packagedGuides.hidden = true;
    const finalStatus = await waitForJob(jobPanel, status);
    picker.hidden = finalStatus?.state === "done";
    packagedGuides.hidden = picker.hidden || !site.packaged.length;
    if (!picker.hidden) return;
    setChildren(jobPanel, h("div.card.stack", {}, h("h2", {}, "Your guide is ready"),
      renderJobLog(finalStatus),
      h("div.actions", {}, h("a.primary", { href: buildLink("identify") }, "Identify a photo"),
        site.guide?.regions.length > 0 && h("a.secondary", { href: buildLink("regions") }, "Name its regions"))));
  }

  await enterDirectory();
  const status = await fetchRunningJob("build");
  if (status) await watchJob(status);
}

function renderPackagedGuide(name) {
  return h("div.card.row.wrap", {}, h("p", {}, `fieldmark comes with a guide to ${name}.`),
    renderButton(`Use the ${name} guide`, () => openGuide(`:${name}`, "identify"), "primary"));
}

/** The path field determines what is built or opened, whether it was typed or set through the list. */
function createDirectoryPicker(watchJob) {
  let directory = null; // the listing of the path in the field, or null if that has been edited since
  const pathInput = h("input", { required: true, spellcheck: "false", oninput: () => showDirectory(null) });
  const listing = h("ul.directories.card", {});
  const summary = h("p.muted", {});
  const outputInput = h("input", { placeholder: "Beside the folder", spellcheck: "false" });
  const keypointsCheckbox = h("input", { type: "checkbox", checked: true });
  const keypointsField = h("label.checkbox", {}, keypointsCheckbox, "Learn keypoints too, if the folder has them");
  const sourceGuides = site.packaged.map((name) => [`:${name}`, `Take them from the ${name} guide`]);
  const partsSelect = renderSelect([["", "Find them in these photos"], ...sourceGuides], "", (source) => { keypointsField.hidden = source !== ""; });
  const presetSelect = renderSelect([["fast", "Fast"], ["accurate", "Accurate: slower, with a larger download"]], "fast", () => {});
  const buildButton = h("button.primary", {}, "Build from this folder");
  const buildForm = h("form.stack", { onsubmit: startBuild }, summary, renderField("Save the guide as", outputInput),
    renderField("Preset", presetSelect), sourceGuides.length > 0 && renderField("Parts", partsSelect), keypointsField, h("div.actions", {}, buildButton));
  const openActions = h("div.actions", { hidden: true },
    renderButton("Open this guide", () => pathInput.reportValidity() && openGuide(pathInput.value, "identify"), "primary"));

  function showDirectory(newDirectory) {
    if (!outputInput.value || outputInput.value === directory?.free_name) outputInput.value = newDirectory?.free_name ?? "";
    directory = newDirectory;
    showAlert("");
    listing.hidden = summary.hidden = !directory;
    buildButton.disabled = directory?.folders.length === 0;
    buildForm.hidden = directory?.is_guide;
    if (!directory) return;
    const renderRow = (text, path) => h("li", {}, renderButton([renderIcon("directory"), text], () => enterDirectory(path), "unstyled"));
    pathInput.value = directory.path;
    openActions.hidden = !directory.is_guide;
    setChildren(summary, `This folder holds ${formatCount(directory.folders.length, "folder")}.`);
    setChildren(listing, directory.parent != null && renderRow("Up one folder", directory.parent),
      !directory.is_guide && directory.folders.map(({ name, path }) => renderRow(name, path)));
  }

  async function enterDirectory(path) {
    showDirectory(await callApi(`folders?${buildQuery({ path })}`));
    element.hidden = false;
  }

  async function startBuild(event) {
    event.preventDefault();
    if (!pathInput.reportValidity()) return;
    if (!directory) await enterDirectory(pathInput.value);
    if (directory.is_guide) throw new Error("That folder is a guide. Open it, or choose a folder of photos.");
    await watchJob(await callApi("build", {
      collection: directory.path, guide: outputInput.value.trim() || directory.free_name,
      keypoints: keypointsCheckbox.checked, preset: presetSelect.value, parts_from: partsSelect.value || null,
    }));
  }

  const element = h("div.stack", { hidden: true },
    h("p", {}, "Choose a folder that holds one folder of photos for each kind, or a guide that you have."),
    h("form.actions.align-end", { onsubmit(event) { event.preventDefault(); return enterDirectory(pathInput.value); } },
      renderField("Folder", pathInput), h("button.secondary", {}, "Go")),
    listing, openActions, buildForm);
  return { element, enterDirectory };
}
