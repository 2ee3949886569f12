// Colours for the values of a column, and their key.

import { button, h } from "./dom.js";

const MISSING = "#c9c6d0";
const DISTINCT = ["#0072b2", "#e69f00", "#009e73", "#d55e00", "#56b4e9", "#cc79a7", "#332288", "#8c6d31"];
const VIRIDIS = ["#440154", "#472d7b", "#3b528b", "#2c728e", "#21918c", "#28ae80", "#5ec962", "#addc30"];
const GOLDEN_ANGLE = 137.5;
const MOST_IN_KEY = 60;

export function swatch(colour) {
  const element = h("span.swatch");
  element.style.background = colour;
  return element;
}

const hashOf = (text) => [...text].reduce((sum, letter) => (31 * sum + letter.codePointAt(0)) % 9973, 7);

/**
 * A value's place among `all` of its column gives its colour, unless `fixed` maps it to one.
 * `onPick(value)` is called from the key, which lists numbers in order and names by their count.
 */
export function byName(values, all, onPick, fixed = new Map()) {
  const counts = new Map();
  for (const value of values) counts.set(value, (counts.get(value) ?? 0) + 1);
  const rank = (name) => (!name ? 2 : Number.isFinite(+name) ? 0 : 1);
  const order = (a, b) => rank(a) - rank(b) || (rank(a) ? counts.get(b) - counts.get(a) : a - b);
  const [names, places] = [[...counts.keys()].sort(order), new Map(all.map((name, at) => [name, at]))];
  const nth = (at) => DISTINCT[at] ?? `hsl(${at * GOLDEN_ANGLE} 60% ${35 + 12 * (at % 3)}%)`;
  const colourOf = (name) => fixed.get(name) ?? nth(places.get(name) ?? all.length + hashOf(name));
  const colours = new Map(names.map((name) => [name, name ? colourOf(name) : MISSING]));
  const entry = (name) => {
    const text = [swatch(colours.get(name)), h("span", {}, name || "No value")];
    const figure = h("span.quiet", {}, counts.get(name).toLocaleString("en"));
    return h("li", {}, button([text, figure], () => onPick(name), { title: "Select these" }));
  };
  const rest = names.length - MOST_IN_KEY;
  return {
    colours: values.map((value) => colours.get(value)),
    key: [
      h("ul.legend", {}, names.slice(0, MOST_IN_KEY).map(entry)),
      rest > 0 && h("p.quiet", {}, `And ${rest.toLocaleString("en")} more values.`),
    ],
  };
}

export function byNumber(values, { low, high }) {
  const colour = (value) => {
    const step = Math.floor(((value - low) / (high - low || 1)) * VIRIDIS.length);
    return value && Number.isFinite(step) ? VIRIDIS[Math.min(step, VIRIDIS.length - 1)] : MISSING;
  };
  const ramp = h("div.ramp");
  ramp.style.background = `linear-gradient(to right, ${VIRIDIS})`;
  return {
    colours: values.map(colour),
    key: h("div.key", {}, ramp, h("p.spread", {}, h("span", {}, low), h("span", {}, high))),
  };
}
