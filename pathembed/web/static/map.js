// A slide in Leaflet. A point's `lng` and `lat` are its level-0 x and y, and zoom 0 is level 0.

import * as L from "../leaflet/leaflet-src.esm.js";
import { pictureUrl } from "./api.js";
import { clamp, fill, h, length } from "./dom.js";

const TILE_PX = 512;
const WHOLE_PX = 2048;
const BACKDROP_PX = 512;
const AFTER_ZOOM_MS = 1000;
const MPP_AT_1X = 10;
const LONGEST_BAR_PX = 140;
const SMALLEST_DRAG_PX = 6;
const SMALLEST_SIGNED_PX = 22;
export const PIXELS = L.extend({}, L.CRS.Simple, { transformation: new L.Transformation(1, 0, 1, 0) });

export const boundsOf = ({ x, y, width, height }) =>
  L.latLngBounds([y, x], [y + height, x + width]);

/** The part of `bounds` that lies on the slide, in whole pixels. */
export function boxIn(bounds, extent) {
  const [x, right] = [bounds.getWest(), bounds.getEast()].map((it) =>
    Math.round(clamp(it, 0, extent.width)),
  );
  const [y, bottom] = [bounds.getSouth(), bounds.getNorth()].map((it) =>
    Math.round(clamp(it, 0, extent.height)),
  );
  return right > x && bottom > y ? { x, y, width: right - x, height: bottom - y } : null;
}

export const zoomFor = (power, mpp) => Math.log2((power * mpp) / MPP_AT_1X);

export function createMap(element, extent, mpp) {
  const bounds = boundsOf(extent);
  const map = L.map(element, {
    crs: PIXELS,
    minZoom: Math.min(-1, Math.floor(Math.log2(256 / Math.max(extent.width, extent.height)))),
    maxZoom: Math.max(2, mpp ? zoomFor(40, mpp) : 0),
    zoomSnap: 0,
    maxBounds: bounds.pad(1),
    boxZoom: false,
    attributionControl: false,
  });
  map.fitBounds(bounds, { animate: false });
  if (mpp) addScaleBar(map, mpp);
  return map;
}

/** Leaflet ends a zoom on a timer, which fails if the map is gone by then. */
export function removeMap(map) {
  map.stop();
  setTimeout(() => map.remove(), AFTER_ZOOM_MS);
}

/** Leaflet's own `redraw` asks for tiles of a fractional zoom. */
export const redraw = (layer, map) => layer.remove().addTo(map);

/**
 * Keeps the setting `view` (x, y, zoom) up with pan and zoom, and goes to it now. The result goes to
 * it again, or with none to where the map began.
 */
export function followView(map, settings) {
  const here = () => [map.getCenter().lng, map.getCenter().lat, map.getZoom()].map((it) => +it.toFixed(3)).join();
  const start = here();
  let isRestoring = false;
  const restore = () => {
    const asked = settings.get("view");
    const isValid = asked?.split(",").map(Number).filter(Number.isFinite).length === 3;
    const [x, y, zoom] = (isValid ? asked : start).split(",").map(Number);
    isRestoring = true;
    map.setView([y, x], zoom, { animate: false });
    isRestoring = false;
  };
  restore();
  map.on("moveend", () => isRestoring || settings.set("view", here()));
  return restore;
}

/** Takes a drag from Leaflet, and from the browser, which would select text or drag a selection. */
export function holdPointer(map, { pointerId }) {
  map.dragging.disable();
  map.getContainer().setPointerCapture(pointerId);
  getSelection().removeAllRanges();
}

function addScaleBar(map, mpp) {
  const [bar, power] = [h("div.scale-bar"), h("span.power")];
  const control = L.control({ position: "bottomleft" });
  control.onAdd = () => h("div.scale", {}, bar, power);
  const update = () => {
    const umPerPx = mpp / 2 ** map.getZoom();
    const decade = 10 ** Math.floor(Math.log10(LONGEST_BAR_PX * umPerPx));
    const um = decade * [5, 2, 1].find((step) => step * decade <= LONGEST_BAR_PX * umPerPx);
    bar.style.width = `${um / umPerPx}px`;
    fill(bar, length(um));
    fill(power, `${+(MPP_AT_1X / umPerPx).toPrecision(2)}×`);
  };
  control.addTo(map);
  map.on("zoom", update);
  update();
}

export function wholeLayer({ slide_id: id, kind }, extent) {
  const address = pictureUrl(id, extent, kind === "patch" ? WHOLE_PX : BACKDROP_PX);
  return L.imageOverlay(address, boundsOf(extent), {
    pane: "tilePane",
    zIndex: 0,
    className: "tissue",
  });
}

/** A box in its own colours, above any heatmap. */
export function cutOut({ slide_id: id }, box) {
  const address = pictureUrl(id, box, Math.min(box.width, 2 * TILE_PX));
  const layer = L.imageOverlay(address, boundsOf(box), { className: "cut-out" });
  return layer.once("error", () => layer.remove());
}

export function slideLayer(slide, extent) {
  const bounds = boundsOf(extent);
  const layer = L.tileLayer("", {
    bounds,
    tileSize: TILE_PX,
    minZoom: -32,
    maxNativeZoom: 0,
    className: "tissue",
  });
  layer.getTileUrl = ({ x, y, z }) => {
    const side = TILE_PX * 2 ** -z;
    const size = Math.min(side, devicePixelRatio > 1.5 ? 2 * TILE_PX : TILE_PX);
    return pictureUrl(
      slide.slide_id,
      { x: x * side, y: y * side, width: side, height: side },
      size,
    );
  };
  return layer;
}

/** Stored tiles on canvases: `draw(context, index, left, top, side)` paints one. */
function tilesLayer({ coords, size_px: sizes }, order, draw, options) {
  const layer = L.gridLayer({ tileSize: TILE_PX, minZoom: -32, ...options });
  layer.createTile = ({ x, y, z }) => {
    const canvas = h("canvas", { width: TILE_PX, height: TILE_PX });
    const [context, scale] = [canvas.getContext("2d"), 2 ** z];
    for (const at of order) {
      const [left, top] = [
        coords[at][0] * scale - x * TILE_PX,
        coords[at][1] * scale - y * TILE_PX,
      ];
      const side = Math.max(1, sizes[at] * scale);
      if (left < TILE_PX && top < TILE_PX && left + side > 0 && top + side > 0)
        draw(context, at, left, top, side);
    }
    return canvas;
  };
  return layer;
}

export function gridLayer(tiles) {
  const outline = (context, _, left, top, side) => {
    const width = clamp(side / 12, 0.6, 2);
    for (const line of [
      { strokeStyle: "#fff", lineWidth: 2 * width },
      { strokeStyle: "#00873c", lineWidth: width },
    ]) {
      Object.assign(context, line).strokeRect(left, top, side, side);
    }
  };
  return tilesLayer(tiles, [...tiles.coords.keys()], outline, { zIndex: 3, className: "grid" });
}

export function heatLayer(heatmap) {
  const { strength, colours } = heatmap;
  const weakestFirst = [...strength.keys()].sort(
    (a, b) => Math.abs(strength[a]) - Math.abs(strength[b]),
  );
  const paint = (context, at, left, top, side) => {
    context.fillStyle = colours[at];
    context.fillRect(Math.floor(left), Math.floor(top), Math.ceil(side) + 1, Math.ceil(side) + 1);
    if (side < SMALLEST_SIGNED_PX || Math.abs(strength[at]) < 0.5) return;
    Object.assign(context, {
      fillStyle: "#000",
      font: "bold 16px sans-serif",
      textAlign: "center",
      textBaseline: "middle",
    });
    context.fillText(strength[at] > 0 ? "+" : "−", left + side / 2, top + side / 2);
  };
  return tilesLayer(heatmap, weakestFirst, paint, { zIndex: 2, className: "heat" });
}

export function classLayer(tiles) {
  const { coords, classes, colours } = tiles;
  if (!coords) throw new Error("These features were imported without their places.");
  const paint = (context, at, left, top, side) => {
    context.fillStyle = colours[classes[at]];
    context.fillRect(Math.floor(left), Math.floor(top), Math.ceil(side) + 1, Math.ceil(side) + 1);
  };
  const classed = [...classes.keys()].filter((at) => classes[at] >= 0);
  return tilesLayer(tiles, classed, paint, { zIndex: 2, opacity: 0.55, className: "classes" });
}

export function namedOutline(box, name) {
  const icon = L.divIcon({ html: h("span", {}, name), className: "box-name", iconSize: null });
  const label = L.marker([box.y, box.x], { icon, interactive: false, keyboard: false });
  return outline(boundsOf(box), "drawn").addLayer(label);
}

/** A dark line on a light one, which shows on any stain. */
export function outline(bounds, className) {
  const line = (style) => L.rectangle(bounds, { fill: false, interactive: false, ...style });
  return L.featureGroup([
    line({ color: "#fff", weight: 6 }),
    line({ color: "#1c1826", weight: 2.5, className }),
  ]);
}

/** Calls `onBox(bounds)` after a drag with Shift held, or any drag while `isArmed()`. */
export function selectBoxes(map, isArmed, onBox) {
  const element = map.getContainer();
  const start = (down) => {
    if (down.button || !down.isPrimary || !(down.shiftKey || isArmed())) return;
    if (down.target.closest(".leaflet-control")) return;
    holdPointer(map, down);
    const boundsTo = (event) =>
      L.latLngBounds(map.mouseEventToLatLng(down), map.mouseEventToLatLng(event));
    const drawn = outline(boundsTo(down)).addTo(map);
    element.onpointermove = (event) =>
      event.isPrimary && drawn.invoke("setBounds", boundsTo(event));
    const end = () => {
      element.onpointermove = element.onpointerup = element.onpointercancel = null;
      removeEventListener("keydown", cancel, { capture: true });
      drawn.remove();
      map.dragging.enable();
    };
    const cancel = (event) => {
      if (event.key !== "Escape") return;
      event.preventDefault(); // Or the viewer would close as well.
      end();
    };
    addEventListener("keydown", cancel, { capture: true });
    element.onpointerup = element.onpointercancel = (up) => {
      end();
      const least = Math.min(
        Math.abs(up.clientX - down.clientX),
        Math.abs(up.clientY - down.clientY),
      );
      if (up.type === "pointerup" && least >= SMALLEST_DRAG_PX) onBox(boundsTo(up));
    };
  };
  element.addEventListener("pointerdown", start, { capture: true });
}
