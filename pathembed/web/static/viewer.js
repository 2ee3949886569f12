// The slide viewer: a dialog over the page, so that closing it returns to the same place.

import { place, settingsOf } from "./address.js";
import { failureOf, get, latestOnly } from "./api.js";
import { collection, follow, patiently, serverAnswers } from "./collection.js";
import { button, byId, errorState, fill, h, own } from "./dom.js";
import {
  boundsOf,
  boxIn,
  createMap,
  cutOut,
  followView,
  outline,
  redraw,
  removeMap,
  selectBoxes,
  slideLayer,
  wholeLayer,
  zoomFor,
} from "./map.js";
import { aboutMatch, gridControl, modelSection, slideFacts } from "./viewer-details.js";
import { tissueSection } from "./viewer-tissue.js";

const POWERS = [2, 5, 10, 20, 40];
const UNKNOWN_PATCH = { x: 0, y: 0, width: 512, height: 512 };
const dialog = byId("viewer");
/** For the address that is open, and for the image that is drawn for it. */
const [nextSignal, nextImageSignal] = [latestOnly(), latestOnly()];
let map;
let tissue;

const note = (text) => fill(byId("viewer-note"), text && h("p", {}, text));
const isArmed = () => byId("select-region").ariaPressed === "true";

function arm(on) {
  byId("select-region").ariaPressed = on;
  fill(byId("select-region"), on ? "Cancel drawing" : "Draw a box to search");
  byId("canvas").classList.toggle("selecting", on);
}

function clear() {
  const signal = nextImageSignal();
  if (map) removeMap(map);
  map = tissue = null;
  arm(false);
  note();
  byId("viewer-tools").hidden = true;
  fill(byId("canvas"));
  fill(byId("viewer-details"));
  return signal;
}

export function closeViewer() {
  nextSignal();
  clear();
  dialog.close();
}

/** `asked` holds `slide`, `at` (x, y, side) for a place on it, and `view` (x, y, zoom). */
export function openViewer(asked, context) {
  const [signal, id] = [nextSignal(), asked.get("slide") ?? ""];
  const focused =
    byId("viewer-details").contains(document.activeElement) && document.activeElement.id;
  byId("viewer-close").onclick = context.leaveViewer;
  dialog.oncancel = (event) => {
    if (isArmed() || tissue?.isDrawing()) event.preventDefault();
    if (isArmed()) byId("select-region").click();
    tissue?.stop();
  };
  dialog.onclose = () => !dialog.open && place().name === "view" && context.leaveViewer();
  fill(byId("viewer-title"), id);
  clear();
  note("Opening the slide…");
  if (!dialog.open) dialog.showModal();
  let drawn = {};
  const fail = (error) => {
    // An outage leaves the slide as it is.
    if (signal.aborted || (error.passing && drawn.image)) return;
    drawn = {};
    clear();
    fill(byId("viewer-title"), id);
    const retry = () => openViewer(asked, context);
    fill(byId("canvas"), errorState("The slide cannot be opened", error, retry));
  };
  const request = async () => {
    const slide = await get("slide", { slide: id }, signal);
    const image = JSON.stringify({ ...slide, case_id: null, metadata: null });
    return [slide, image, image === drawn.image || (await extentOf(slide, signal))];
  };
  const draw = async () => {
    const [slide, image, extent] = await patiently(request, fail, signal);
    const match = context.findMatch && (await context.findMatch());
    if (signal.aborted) return;
    const isNew = image !== drawn.image;
    if (isNew) drawn = { image, describe: show(slide, extent, asked, context, clear()) };
    drawn.describe(slide, match);
    const again = focused && byId(focused);
    if (isNew) (again && !again.disabled ? again : (map?.getContainer() ?? byId("viewer-close"))).focus();
  };
  follow(() => draw().catch(fail), signal);
}

function placeIn(asked) {
  const [x, y, side] = (asked.get("at") ?? "").split(",").map(Number);
  return side > 0 && Number.isFinite(x + y + side) ? { x, y, width: side, height: side } : null;
}

/** Imported features may know only where their tiles lie, or not even that. */
async function extentOf(slide, signal) {
  if (slide.width_px) return { x: 0, y: 0, width: slide.width_px, height: slide.height_px };
  if (slide.kind === "patch") return UNKNOWN_PATCH;
  const { coords, size_px: sizes } = await get("tiles", { slide: slide.slide_id }, signal);
  const far = (axis) =>
    coords.reduce((most, corner, at) => Math.max(most, corner[axis] + sizes[at]), 1);
  return coords?.length ? { x: 0, y: 0, width: far(0), height: far(1) } : null;
}

function showTitle(slide, match) {
  // Only an annotation's label is the hit's own.
  const annotated = match && collection.label === "label" && slide.kind !== "patch";
  const diagnosis = own((annotated ? match.hit : slide).metadata, collection.label);
  fill(
    byId("viewer-title"),
    diagnosis && [h("span", { title: diagnosis }, diagnosis), " "],
    h(diagnosis ? "span.quiet" : "span", {}, slide.slide_id),
  );
}

/** Draws the image with its tools. Returns a function that writes what is said of it. */
function show(slide, extent, asked, { findMatch, searchRegion }, signal) {
  const settings = settingsOf("view", { slide: [slide.slide_id], at: [asked.get("at")] }, signal);
  const mappable = extent && slide.kind !== "patch";
  byId("viewer-tools").hidden = false;
  byId("select-region").hidden = !mappable;
  byId("search-view").onclick = () => searchRegion(slide, null);
  fill(byId("search-view"), mappable ? "Search this view" : "Search with all of it");
  fill(byId("zooms"));
  let grid;
  if (extent) {
    const element = h("div", {
      role: "application",
      "aria-label": "The slide. Arrow keys pan; plus and minus zoom.",
    });
    fill(byId("canvas"), element);
    map = createMap(element, extent, slide.mpp);
    grid = mappable && slide.tiles > 0 && gridControl({ map, slide, signal, settings }, note);
    showImage(slide, extent, signal, () => grid && grid.showGrid());
    showZooms(slide, extent);
  } else {
    note("This slide was imported without its image or its tiles’ positions.");
  }
  if (mappable && slide.tiles > 0) tissue = allowBoxes({ map, slide, signal, settings }, extent);
  if (mappable) allowRegions(extent, (box) => searchRegion(slide, box));
  const goTo = placeMarker(slide);
  if (mappable && placeIn(asked)) goTo(placeIn(asked));
  if (map) followView(map, settings);
  // A hit is opened for its tissue, so the heatmap starts off and the model comes last.
  const view = mappable && { map, goTo, settings, on: !findMatch };
  const model = collection.model && slide.tiles > 0 && modelSection(slide, view, signal);
  const [ranked, facts] = [h("div"), h("div")];
  const about = h("section", {}, h("h2", {}, "Slide"), facts, grid && grid.control);
  fill(byId("viewer-details"), findMatch ? [ranked, about, model] : [model, about], tissue?.section);
  let written;
  return (now, match) => {
    showTitle(now, match);
    fill(facts, slideFacts(now));
    if (match) settings.set("hit", match.hit.rank);
    // A panel that would be the same stays, and so keeps the focus.
    const panel = JSON.stringify(match && { ...match, pictures: null });
    if (panel !== written) fill(ranked, match && aboutMatch(match));
    written = panel;
  };
}

/** A function that goes to a box and outlines it, with some of its surroundings in view. */
function placeMarker(slide) {
  let marker;
  return (box) => {
    const bounds = boundsOf(box);
    marker?.remove();
    map.fitBounds(bounds.pad(0.6), { maxZoom: 1, animate: false });
    marker = outline(bounds, "place").addLayer(cutOut(slide, box)).addTo(map);
  };
}

/** Pieces that fail are asked for again once the first of them can be had. */
function showImage(slide, extent, signal, withoutImage) {
  // The whole slide, coarsely, is the backdrop while its finer pieces load.
  const whole = wholeLayer(slide, extent).addTo(map);
  const pieces = slide.kind !== "patch" && slideLayer(slide, extent).addTo(map);
  const backdrop = whole.getElement().src;
  let mending = false;
  const mend = async (address) => {
    if (mending) return;
    mending = true;
    let error = await failureOf(address);
    if (error && !error.passing && !signal.aborted) withoutImage();
    do {
      if (error && !signal.aborted) note(`The image cannot be shown. ${error.message}`);
      await serverAnswers();
    } while (!signal.aborted && (error = await failureOf(address)));
    if (signal.aborted) return;
    mending = false;
    note();
    whole.setUrl(backdrop).addTo(map);
    if (pieces) redraw(pieces, map);
  };
  whole.on("error", () => whole.remove() && mend(backdrop));
  if (pieces) pieces.on("tileerror", ({ tile }) => mend(tile.src));
}

function showZooms({ mpp }, extent) {
  const power = (it) => button(`${it}×`, () => map.setZoom(zoomFor(it, mpp)));
  const reachable = POWERS.filter((it) => mpp && zoomFor(it, mpp) >= map.getMinZoom());
  fill(
    byId("zooms"),
    button("Fit", () => map.fitBounds(boundsOf(extent))),
    reachable.map(power),
  );
}

function allowBoxes(view, extent) {
  const onDraw = (on) => {
    arm(false);
    byId("canvas").classList.toggle("selecting", on);
    note(on && "Drag boxes over the tissue that you named.");
  };
  return tissueSection({ ...view, onDraw, inView: () => boxIn(map.getBounds(), extent) });
}

function allowRegions(extent, search) {
  const use = (bounds, onBox) => {
    const box = boxIn(bounds, extent);
    if (box) onBox(box);
    else note("That is outside the slide.");
  };
  const isTeaching = () => tissue?.isDrawing();
  const onDrag = (bounds) => use(bounds, isTeaching() ? tissue.add : search);
  selectBoxes(map, () => isArmed() || isTeaching(), onDrag);
  byId("search-view").onclick = () => use(map.getBounds(), search);
  byId("select-region").onclick = () => {
    tissue?.stop();
    arm(!isArmed());
    note(isArmed() && "Drag a box over the tissue to search with.");
  };
}
