// Many points in Leaflet, on canvases: drawing them, finding one, and a lasso. A place is [x, y].

import * as L from "../leaflet/leaflet-src.esm.js";
import { clamp, h } from "./dom.js";
import { holdPointer, PIXELS, redraw } from "./map.js";

const TILE_PX = 512;
const SIDE_PX = 512;
const REACH_PX = 10;
const MOST_ROUND = 10_000;
const FADED = "#e6e4eb";
// A prime above any count of points, so that no slide's lie on top of all others.
const STRIDE = 100_003;

const latLngOf = ([x, y]) => L.latLng(y * SIDE_PX, x * SIDE_PX);
const placeOf = ({ lat, lng }) => [lng / SIDE_PX, lat / SIDE_PX];

export class PointMap {
  #places;
  #colours = [];
  #chosen = null;
  #layer = L.gridLayer({ tileSize: TILE_PX, minZoom: -4, updateWhenZooming: false });

  constructor(element, places) {
    const bounds = L.latLngBounds(latLngOf([0, 0]), latLngOf([1, 1]));
    this.#places = places;
    this.map = L.map(element, {
      crs: PIXELS,
      minZoom: -2,
      maxZoom: 8,
      zoomSnap: 0,
      maxBounds: bounds.pad(2),
      boxZoom: false,
      fadeAnimation: false,
      attributionControl: false,
    });
    this.map.fitBounds(bounds.pad(0.04), { animate: false });
    this.#layer.createTile = (tile) => this.#draw(tile);
    this.#layer.addTo(this.map);
  }

  /** Points outside `chosen`, a Set of their numbers, are faded. */
  paint(colours, chosen) {
    [this.#colours, this.#chosen] = [colours, chosen];
    redraw(this.#layer, this.map);
  }

  #draw({ x, y, z }) {
    const side = TILE_PX * devicePixelRatio;
    const canvas = h("canvas", { width: side, height: side });
    const [context, scale, total] = [canvas.getContext("2d"), SIDE_PX * 2 ** z, this.#colours.length];
    const radius = clamp((0.2 * scale) / Math.sqrt(total), 1, 6);
    context.scale(devicePixelRatio, devicePixelRatio);
    for (const faded of this.#chosen ? [true, false] : [false]) {
      for (let turn = 0; turn < total; turn++) {
        const at = (turn * STRIDE) % total;
        const left = this.#places[at][0] * scale - x * TILE_PX;
        const top = this.#places[at][1] * scale - y * TILE_PX;
        if (Math.min(left, top) < -radius || Math.max(left, top) > TILE_PX + radius) continue;
        if (this.#chosen && this.#chosen.has(at) === faded) continue;
        context.fillStyle = faded ? FADED : this.#colours[at];
        if (total > MOST_ROUND && radius < 3) {
          context.fillRect(left - radius, top - radius, 2 * radius, 2 * radius);
        } else {
          context.beginPath();
          context.arc(left, top, radius, 0, 2 * Math.PI);
          context.fill();
        }
      }
    }
    return canvas;
  }

  /** The number of the point under the pointer, or -1. */
  nearest(latLng) {
    const [x, y] = placeOf(latLng);
    let [best, least] = [-1, (REACH_PX / (SIDE_PX * 2 ** this.map.getZoom())) ** 2];
    this.#places.forEach((place, at) => {
      const square = (place[0] - x) ** 2 + (place[1] - y) ** 2;
      if (square < least) [best, least] = [at, square];
    });
    return best;
  }

  tooltip(at, content) {
    const point = latLngOf(this.#places[at]);
    const tip = L.tooltip(point, { content, opacity: 1 }).addTo(this.map);
    const [{ y }, half] = [this.map.latLngToContainerPoint(point), tip.getElement().offsetHeight / 2 + 2];
    tip.options.offset = [10, clamp(y, half, this.map.getSize().y - half) - y];
    return tip.setLatLng(point);
  }

  /** Calls `onLasso(numbers)` after a drag with Shift held, or any drag while `isArmed()`. */
  allowLasso(isArmed, onLasso) {
    const [{ map }, element] = [this, this.map.getContainer()];
    const start = (down) => {
      if (down.button || !down.isPrimary || !(down.shiftKey || isArmed())) return;
      if (down.target.closest(".leaflet-control")) return;
      holdPointer(map, down);
      const style = { color: "#553c8b", weight: 2, interactive: false };
      const line = L.polygon([map.mouseEventToLatLng(down)], style).addTo(map);
      element.onpointermove = (event) => event.isPrimary && line.addLatLng(map.mouseEventToLatLng(event));
      element.onpointerup = element.onpointercancel = ({ type }) => {
        element.onpointermove = element.onpointerup = element.onpointercancel = null;
        line.remove();
        map.dragging.enable();
        const corners = line.getLatLngs()[0].map(placeOf);
        if (type !== "pointerup" || corners.length < 3) return;
        // The drag ends in a click, which would open a point.
        const swallow = (click) => click.stopImmediatePropagation();
        addEventListener("click", swallow, { capture: true });
        setTimeout(() => removeEventListener("click", swallow, { capture: true }));
        onLasso([...this.#places.keys()].filter((at) => encloses(corners, this.#places[at])));
      };
    };
    element.addEventListener("pointerdown", start, { capture: true });
  }
}

function encloses(corners, [x, y]) {
  let inside = false;
  for (let at = 0, from = corners.at(-1); at < corners.length; from = corners[at++]) {
    const to = corners[at];
    if (from[1] > y === to[1] > y) continue;
    if (x < from[0] + ((y - from[1]) * (to[0] - from[0])) / (to[1] - from[1])) inside = !inside;
  }
  return inside;
}
