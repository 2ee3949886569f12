// Starts the page, and shows the part that the address names.

import "./adding.js";
import { go, onMove, place, remember } from "./address.js";
import { leaveMap, mapTitle, showMap } from "./cohort-map.js";
import { collection, onCollectionChange, onOutage, watchCollection } from "./collection.js";
import { byId, count, emptyState, errorState, fill, skeletons } from "./dom.js";
import { hitAt, searchRegion, searchTitle, showSearch } from "./search.js";
import { leaveSlides, showSlides, slidesTitle } from "./slides.js";
import { closeViewer, openViewer } from "./viewer.js";

const PAGES = {
  search: [showSearch, searchTitle],
  slides: [showSlides, slidesTitle, leaveSlides],
  map: [showMap, mapTitle, leaveMap],
};

/** Where each tab leads, and the address of the page that is open or lies under the viewer. */
let [tabs, behind] = [{ search: "#search", slides: "#slides", map: "#map" }, null];
let viewing = false;

function showFrame() {
  const { name: page } = place(behind);
  for (const name of Object.keys(PAGES)) {
    byId(`${name}-page`).hidden = name !== page || !collection.slides;
    Object.assign(byId(`tab-${name}`), { href: tabs[name], ariaCurrent: name === page ? "page" : null });
  }
  const title = viewing ? place().asked.get("slide") : PAGES[page][1]();
  document.title = [title, collection.name, "pathembed"].join(" · ");
}

function leaveViewer() {
  if (history.state?.overPage) history.back();
  else go(behind, { replace: true });
}

/** `arrived` by Back, a link or a reload, and not by a control of the page. */
async function route(arrived) {
  const [address, { name, asked }, state] = [location.hash, place(), history.state];
  const [wasViewing, before] = [viewing, behind];
  viewing = name === "view";
  behind = viewing ? (state?.behind ?? behind ?? "#search") : address || "#search";
  const page = place(behind);
  tabs = { ...tabs, ...state?.tabs, [page.name]: behind };
  remember({ tabs, behind, overPage: state?.overPage ?? (viewing && !wasViewing && !!before) });

  if (before && place(before).name !== page.name) PAGES[place(before).name][2]?.();
  // A dialog covers all that is not inside it.
  const top = viewing ? byId("viewer") : document.body;
  if (byId("outage").parentNode !== top) {
    top.querySelector(":scope > header").after(byId("outage"));
    top.append(byId("messages"));
  }

  // A page that stays as it was is left alone, and so keeps its focus.
  const shown = PAGES[page.name][0](page.asked);
  showFrame();
  if (viewing) {
    const findMatch = page.name === "search" && asked.has("hit") && (() => hitAt(asked));
    openViewer(asked, { findMatch, leaveViewer, searchRegion });
  } else {
    closeViewer();
    const lostFocus = wasViewing && !document.activeElement.closest("#results a");
    if (lostFocus && name === "search") byId("status").focus({ preventScroll: true });
    if (before && (place(before).name !== name || (wasViewing && before !== behind))) scrollTo(0, 0);
  }
  const current = behind;
  await shown;
  if (behind !== current) return;
  showFrame();
  if (arrived && !viewing && state?.scroll !== undefined) scrollTo(0, state.scroll);
}

onCollectionChange(() => {
  const { name, cases, tiles } = collection;
  fill(byId("collection"), `${name} · ${count(cases, "case")} · ${count(tiles, "tile")}`);
  const advice = "Slides appear here as soon as they have been embedded.";
  fill(byId("trouble"), !collection.slides && emptyState("This collection is empty", advice));
  if (behind) showFrame();
  else onMove(route);
});

onOutage((error) => {
  const text = error && behind ? `${error.message} The page carries on when it is back.` : "";
  if (byId("outage").textContent !== text) fill(byId("outage"), text);
  if (error && !behind) fill(byId("trouble"), errorState("The collection cannot be opened", error));
});

fill(byId("trouble"), skeletons(4));
watchCollection();
