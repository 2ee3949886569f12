// The map of the cohort: slides or tiles as points, coloured by a column.

import { addressOf, go, place, settingsOf } from "./address.js";
import { boxOf, get, latestOnly, pictureUrl, post, save } from "./api.js";
import { collection, follow, patiently } from "./collection.js";
import { byName, byNumber } from "./colouring.js";
import { announce, button, byId, count, errorState, fill, h, heading, own } from "./dom.js";
import { followView, removeMap } from "./map.js";
import { picture } from "./picture.js";
import { PointMap } from "./points.js";

const LISTED_AT_ONCE = 24;
const HOVER_MS = 60;
// A few numbers are likelier to be codes, as of hospitals, than a scale.
const MOST_CODES = 20;
const IDS = ["case_id", "slide_id"];
/** For the address that is open, and for the layout that is drawn for it. */
const [nextSignal, nextLayoutSignal] = [latestOnly(), latestOnly()];
/** What the address asks for, and the `points` that are on the page. */
let [wanted, drawn] = [{}, null];
let loading;

export const mapTitle = () => `Map of ${wanted.of}`;

const isArmed = () => byId("lasso").ariaPressed === "true";
const counted = (number) => count(number, wanted.of.slice(0, -1));
const slideOf = (at) => drawn.points.slides[drawn.points.owners[at]];

function arm(on) {
  byId("lasso").ariaPressed = on;
  fill(byId("lasso"), on ? "Cancel the lasso" : "Select with a lasso");
  byId("plot").classList.toggle("selecting", on);
}

function turnTo(changes) {
  const { of, colour } = { ...wanted, ...changes };
  const view = of === wanted.of && place().asked.get("view");
  go(addressOf("map", Object.entries({ of, colour, view }).filter(([, value]) => value)));
}

function valueOf(at, column) {
  const slide = slideOf(at);
  if (IDS.includes(column)) return slide[column];
  return own(drawn.points.columns, column)?.[at] ?? own(slide.metadata, column) ?? "";
}

function tileOf(at) {
  const [x, y, side] = drawn.points.footprints?.[at] ?? [];
  return side > 0 && slideOf(at).kind !== "patch" ? boxOf({ x, y, size_px: side }) : null;
}

function viewOf(at) {
  const tile = tileOf(at);
  const where = tile && { at: [tile.x, tile.y, tile.width].join() };
  return addressOf("view", { slide: slideOf(at).slide_id, ...where });
}

function about(at) {
  const [{ slide_id: id }, value] = [slideOf(at), valueOf(at, drawn.column)];
  return [
    picture([pictureUrl(id, tileOf(at), 256)]),
    h("div.caption", {}, h("h3", {}, id), value !== id && value && h("p", {}, value)),
  ];
}

function choose(numbers, listed = LISTED_AT_ONCE) {
  drawn.chosen = numbers?.length ? new Set(numbers) : null;
  drawn.plot.paint(drawn.colours, drawn.chosen);
  arm(false);
  if (numbers && !numbers.length) announce("The lasso holds no point.");
  if (!drawn.chosen) return fill(byId("selection"));
  const fields = Object.entries({ of: wanted.of, version: drawn.points.version, points: numbers.join() });
  const download = () =>
    post("map/table", fields).then(
      (table) => save(table, "selection.csv"),
      (error) => announce(error.message, { problem: "Not saved." }),
    );
  const card = (at) => h("li", {}, h("a.card", { href: viewOf(at) }, about(at)));
  fill(
    byId("selection"),
    h(
      "div.toolbar",
      {},
      h("h2", { role: "status" }, `${counted(numbers.length)} selected`),
      button("Save as CSV", download),
      button("Clear", () => choose(null)),
    ),
    h("ul.cards", {}, numbers.slice(0, listed).map(card)),
    numbers.length > listed && button("Show more", () => choose(numbers, listed + LISTED_AT_ONCE)),
  );
}

function colour() {
  const { slides, columns, owners } = drawn.points;
  const metadata = slides.flatMap((slide) => Object.keys(slide.metadata));
  const names = [...new Set([...Object.keys(columns), ...metadata, ...IDS])];
  const column = [wanted.colour, "tissue_class", collection.label, names[0]].find((it) => names.includes(it));
  fill(byId("map-colour"), names.map((value) => h("option", { value }, heading(value))));
  byId("map-colour").value = drawn.column = column;
  const values = owners.map((_, at) => valueOf(at, column));
  // The whole collection's values decide the colours, so that all maps agree.
  const { values: all = [], low = null, high } = collection.columns.find(({ name }) => name === column) ?? {};
  const isScale = low !== null && (!all.length || all.length > MOST_CODES);
  const pick = (name) => choose([...values.keys()].filter((at) => values[at] === name));
  const fixed = new Map(column === "tissue_class" ? Object.entries(collection.tissue_classes) : []);
  const { colours, key } = isScale ? byNumber(values, { low, high }) : byName(values, all.map((it) => it.value), pick, fixed);
  drawn.colours = colours;
  fill(byId("map-key"), h("h2", {}, heading(column)), key);
  choose(drawn.chosen && [...drawn.chosen]);
}

function followPointer(plot) {
  let [under, tip, resting] = [-1];
  const hover = (at) => {
    if (at === under) return;
    under = at;
    clearTimeout(resting);
    tip?.remove();
    byId("plot").classList.toggle("pointing", at >= 0);
    // Or a sweep of the pointer would ask for the picture of every point on its way.
    if (at >= 0) resting = setTimeout(() => (tip = plot.tooltip(at, h("div", {}, about(at)))), HOVER_MS);
  };
  plot.map.on("mousemove", ({ latlng, originalEvent }) => hover(originalEvent.buttons ? -1 : plot.nearest(latlng)));
  plot.map.on("mouseout zoomstart unload", () => hover(-1));
  plot.map.on("click", ({ latlng }) => {
    const at = plot.nearest(latlng);
    hover(-1);
    if (at >= 0) go(viewOf(at));
  });
}

/** Leaflet measures its element, which has no size while another page is open. */
const onceShown = (element) =>
  element.offsetWidth ||
  new Promise((resolve) => new ResizeObserver(() => element.offsetWidth && resolve()).observe(element));

function clear() {
  const signal = nextLayoutSignal();
  if (drawn) removeMap(drawn.plot.map);
  drawn = null;
  for (const id of ["map-key", "selection"]) fill(byId(id));
  fill(byId("map-count"), "Map");
  return signal;
}

function layOut(points, layout) {
  const subject = { of: wanted.of === "tiles" ? ["tiles"] : ["slides", null] };
  const settings = settingsOf("map", subject, clear());
  const element = h("div", { role: "application", "aria-label": "The map. Arrow keys pan; plus and minus zoom." });
  fill(byId("plot"), element);
  const plot = new PointMap(element, points.places);
  plot.allowLasso(isArmed, choose);
  followPointer(plot);
  drawn = { layout, plot, restoreView: followView(plot.map, settings) };
}

/** The same points only get new colours, and so keep the selection. */
async function draw(signal) {
  const fail = (error) => {
    if (signal.aborted || (error.passing && drawn)) return;
    clear();
    fill(byId("plot"), errorState("The map cannot be drawn", error, start));
  };
  try {
    const points = await patiently(() => get("map", { of: wanted.of }, signal), fail, signal);
    await onceShown(byId("plot"));
    if (signal.aborted) return;
    const layout = JSON.stringify([points.places, points.owners, points.slides.map((it) => it.slide_id)]);
    const content = JSON.stringify([points.version, collection.columns, collection.tissue_classes, collection.label]);
    if (layout !== drawn?.layout) layOut(points, layout);
    if (content === drawn.content) return;
    drawn.content = content;
    drawn.points = points;
    const isSample = wanted.of === "tiles" && points.owners.length < collection.tiles;
    fill(byId("map-count"), isSample && "A sample of ", counted(points.owners.length));
    colour();
  } catch (error) {
    fail(error);
  }
}

function start() {
  const signal = nextSignal();
  clear();
  fill(byId("plot"), h("p.state.loading", {}, "Laying out the map. The first time, this can take a minute."));
  loading = follow(() => draw(signal), signal);
}

/** Resolves when the map is on the page. */
export function showMap(asked) {
  const before = wanted;
  wanted = { of: asked.get("of") === "tiles" ? "tiles" : "slides", colour: asked.get("colour") };
  byId("map-of").value = wanted.of;
  if (wanted.of !== before.of) start();
  else if (drawn && wanted.colour !== before.colour) colour();
  if (place().name === "map") drawn?.restoreView();
  return loading();
}

export function leaveMap() {
  nextSignal();
  clear();
  wanted = {};
}

new ResizeObserver(() => byId("plot").offsetWidth && drawn?.plot.map.invalidateSize()).observe(byId("plot"));

byId("map-of").onchange = () => turnTo({ of: byId("map-of").value });
byId("map-colour").onchange = () => turnTo({ colour: byId("map-colour").value });
byId("lasso").onclick = () => arm(!isArmed());
