// Entry point: the hash router and the header.
import { buildLink, loadSite, site } from "./api.js";
import { getChecklist } from "./checklist.js";
import { h, renderIcon, renderMessage, reportErrors, setChildren, showAlert } from "./dom.js";
import { formatCount } from "./format.js";
import { showAdditionsPage } from "./pages/additions.js";
import { showAuditPage } from "./pages/audit.js";
import { showBrowsePage, showClassPage, showComparePage, showMapPage } from "./pages/browse.js";
import { showChecklistPage } from "./pages/checklist.js";
import { showIdentifyPage } from "./pages/identify.js";
import { showInterviewPage } from "./pages/interview.js";
import { showJudgePage, showStudyPage } from "./pages/judge.js";
import { showNewGuidePage } from "./pages/new-guide.js";
import { showRegionsPage } from "./pages/regions.js";
import { showTeachPage } from "./pages/teach.js";

const TAB_TITLES = { identify: "Identify", ask: "Ask", teach: "Teach", browse: "Browse", regions: "Regions", audit: "Audit", new: "New guide" };
// Each page's handler and tab.
const ROUTES = new Map(Object.entries({
  identify: [showIdentifyPage, "identify"],
  checklist: [showChecklistPage, "identify"],
  additions: [showAdditionsPage, "identify"],
  ask: [showInterviewPage, "ask"],
  teach: [showTeachPage, "teach"],
  judge: [showJudgePage, "teach"],
  study: [showStudyPage, "teach"],
  browse: [showBrowsePage, "browse"],
  class: [showClassPage, "browse"],
  compare: [showComparePage, "browse"],
  map: [showMapPage, "browse"],
  regions: [showRegionsPage, "regions"],
  audit: [showAuditPage, "audit"],
  new: [showNewGuidePage, "new"],
}));
const OWNER_PAGES = ["audit", "additions"];
const PAGES_WITHOUT_PHOTOS = ["identify", "checklist", "new"];
const main = document.querySelector("main");
let shownGuideId = null; // of the guide that the page was rendered for, if it depends on one

function isAvailable(page) {
  if (page === "new") return site.can_choose;
  return site.guide && (site.owner || !OWNER_PAGES.includes(page));
}

function resolveRoute() {
  const [requestedPage, search] = location.hash.slice(2).split("?");
  const page = ROUTES.has(requestedPage) && isAvailable(requestedPage) ? requestedPage : site.guide ? "identify" : "new";
  const [showPage, tab] = ROUTES.get(page);
  return { page, showPage, tab, params: new URLSearchParams(search) };
}

function updateHeader() {
  const { tab: activeTab } = resolveRoute();
  document.title = `${TAB_TITLES[activeTab]} · ${site.name ?? "fieldmark"}`;
  setChildren(document.querySelector("#guide-name"), site.name);
  const { source, classCount } = getChecklist();
  const chip = setChildren(document.querySelector("#checklist"), `Checklist: ${source === "none" ? "off" : formatCount(classCount, "kind")}`);
  chip.classList.toggle("active", source !== "none");
  chip.hidden = !site.guide;
  setChildren(document.querySelector("footer"), site.guide?.credit).hidden = !site.guide?.credit;
  setChildren(document.querySelector("nav"), Object.keys(TAB_TITLES).filter(isAvailable).map((tab) => (
    h("a", { href: buildLink(tab), "aria-current": tab === activeTab && "page" }, renderIcon(tab), TAB_TITLES[tab]))));
}

function renderPhotosRequired(tab) {
  return h("section.empty-state", {}, renderIcon(tab), h("h1", {}, "This page needs example photos"),
    h("p", {}, renderMessage(site.needs_photos)),
    site.can_choose && h("a.primary", { href: buildLink("new") }, "Build a guide from your photos"),
    h("a", { href: buildLink("identify") }, "Identify a photo"));
}

async function showCurrentRoute() {
  // Each navigation gets a new element, so a page that is left while loading renders into a detached one.
  const view = h("div.page", {});
  shownGuideId = null;
  showAlert("");
  setChildren(main, view).focus({ preventScroll: true });
  scrollTo(0, 0);
  // The guide may have changed since the last navigation.
  await loadSite().catch((error) => (site.labels ? showAlert(error.message) : Promise.reject(error)));
  if (!view.isConnected) return;
  const { page, showPage, tab, params } = resolveRoute();
  shownGuideId = page === "new" ? null : site.guide_id;
  updateHeader();
  if (site.needs_photos && !PAGES_WITHOUT_PHOTOS.includes(page)) setChildren(view, renderPhotosRequired(tab));
  else if (site.guide || site.can_choose) await showPage(view, params);
  else setChildren(view, h("h1", {}, "There is no guide here yet"), h("p", {}, "Reload this page once it is built."));
}

for (const type of ["site", "checklist", "storage"]) addEventListener(type, updateHeader);
addEventListener("site", reportErrors(() => shownGuideId && shownGuideId !== site.guide_id && showCurrentRoute()));
addEventListener("hashchange", reportErrors(showCurrentRoute));
reportErrors(showCurrentRoute)();
