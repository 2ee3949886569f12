// The panel beside a slide: the match, the model's evidence, the metadata and the layers.

import { go } from "./address.js";
import { get } from "./api.js";
import { collection, follow, patiently } from "./collection.js";
import { button, checkbox, facts, fill, h, metadataFacts } from "./dom.js";
import { scaleOf } from "./gallery.js";
import { gridLayer, heatLayer } from "./map.js";
import { heatmapKey, noScore, verdict } from "./scores.js";

const STRONGEST_TILES = 5;

const section = (title, ...content) => h("section", {}, h("h2", {}, title), content);

export function aboutMatch({ hit, total, previous, next, pictures }) {
  // Replacing the address keeps Back leading to the gallery.
  const step = (id, text, to) => button(text, () => go(to, { replace: true }), { id, disabled: !to });
  return section(
    `Match ${hit.rank} of ${total}`,
    h(
      "p.spread",
      {},
      h("span.score", {}, `Score ${hit.score.toFixed(3)}`),
      h("span.quiet", {}, scaleOf(hit)),
    ),
    h(
      "div.buttons.even",
      {},
      step("previous-hit", "← Previous", previous),
      step("next-hit", "Next →", next),
    ),
    h("figure", {}, h("div.compared", {}, pictures), h("figcaption.quiet", {}, "Your query")),
  );
}

export function slideFacts(slide) {
  const pairs = [
    ["Case", slide.case_id],
    ...metadataFacts(slide.metadata),
    slide.width_px && [
      "Size",
      `${slide.width_px.toLocaleString("en")} × ${slide.height_px.toLocaleString("en")} px`,
    ],
    slide.mpp && ["Scale", `${+slide.mpp.toPrecision(3)} µm/px`],
  ];
  return facts(pairs.filter(Boolean));
}

/** A checkbox that the address remembers as `name`. `show(on)` is called now and at each click. */
export function layerSwitch(text, name, settings, show, usual = false) {
  const on = (settings.get(name) ?? (usual ? "on" : "off")) === "on";
  show(on);
  return checkbox(text, on, (checked) => {
    settings.set(name, checked ? "on" : "off");
    show(checked);
  });
}

export function gridControl({ map, slide, signal, settings }, note) {
  let [grid, isOn] = [null, false];
  const toggle = async (on) => {
    isOn = on;
    if (!on && !grid) return;
    try {
      grid ??= get("tiles", { slide: slide.slide_id }, signal).then(gridLayer);
      const layer = await grid;
      if (!signal.aborted) map[isOn ? "addLayer" : "removeLayer"](layer);
    } catch (error) {
      grid = null;
      if (!signal.aborted) note(`The tiles cannot be shown. ${error.message}`);
    }
  };
  const control = layerSwitch(`Outline the tiles taken (${slide.tiles.toLocaleString("en")})`, "tiles", settings, toggle);
  return { control, showGrid: () => isOn || control.querySelector("input").click() };
}

function heatmapControls(heatmap, { map, goTo, settings, on }) {
  const layer = heatLayer(heatmap);
  const opacity = h("input", { type: "range", min: 0.1, max: 1, step: 0.05, value: 0.6 });
  opacity.oninput = () => layer.setOpacity(opacity.value);
  opacity.oninput();
  const { probabilities, coords, size_px: sizes, shown } = heatmap;
  const key = h(
    "div.stack",
    {},
    heatmapKey(shown),
    h("p.quiet", {}, "Relative to this slide’s strongest tile."),
    h("label.spread", {}, "Opacity", opacity),
  );
  const toggle = (visible) => {
    map[visible ? "addLayer" : "removeLayer"](layer);
    map.getContainer().classList.toggle("greyed", visible);
    key.hidden = !visible;
  };
  const strongest = [...probabilities.keys()].sort((a, b) => probabilities[b] - probabilities[a]);
  const jump = (at, rank) => {
    const box = { x: coords[at][0], y: coords[at][1], width: sizes[at], height: sizes[at] };
    return button(rank + 1, () => goTo(box), {
      "aria-label": `Go to tile ${rank + 1} for ${shown}`,
    });
  };
  return [
    layerSwitch("Heatmap", "heatmap", settings, toggle, on),
    key,
    h("p.quiet", {}, `Go to the strongest tiles for ${shown}`),
    h("div.buttons.even", {}, strongest.slice(0, STRONGEST_TILES).map(jump)),
  ];
}

/** `view` holds the map, if the slide has one. */
export function modelSection({ slide_id: slide }, view, signal) {
  const [said, controls] = [h("div.stack", {}, h("p.quiet", {}, "Scoring…")), h("div.stack")];
  const fail = (error) => fill(said, h("p.notice.error", {}, `No score. ${error.message}`));
  const ask = (path) => patiently(() => get(path, { slide }, signal), fail, signal);
  // The heatmap depends only on the tiles, and with other tiles the whole viewer is drawn anew.
  const draw = async () => {
    const [score] = await ask("scores");
    const heatmap = score && view && !controls.hasChildNodes() && (await ask("heatmap"));
    if (signal.aborted) return;
    fill(said, score ? verdict(score) : noScore());
    if (heatmap?.coords) fill(controls, heatmapControls(heatmap, view));
  };
  follow(() => draw().catch(fail), signal);
  const { task, label } = collection.model;
  return section(`Predicted ${task === "survival" ? "risk" : label.replaceAll("_", " ")}`, said, controls);
}
