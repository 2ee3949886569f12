// Hits as cards, under the diagnoses that are suggested.

import { boxOf, pictureUrl } from "./api.js";
import { collection } from "./collection.js";
import { bars, count, facts, h, heading, length, metadataFacts, own, percent } from "./dom.js";
import { picture } from "./picture.js";

const MOST_FACTS = 5;

export function hitAddress(hit) {
  const box = boxOf(hit);
  const place = box && { at: [box.x, box.y, box.width].join() };
  return `#view?${new URLSearchParams({ slide: hit.slide_id, ...place, hit: hit.rank })}`;
}

export const scaleOf = (hit) =>
  [hit.magnification && `${hit.magnification}×`, hit.size_um && length(hit.size_um)]
    .filter(Boolean)
    .join(" · ");

function card(hit) {
  const diagnosis = own(hit.metadata, collection.label);
  const names = [
    ["Case", hit.case_id],
    ...(hit.slide_id === hit.case_id ? [] : [["Slide", hit.slide_id]]),
  ];
  const caption = h(
    "div.caption",
    {},
    h(
      "h3",
      {},
      diagnosis ?? (collection.label ? h("span.quiet", {}, "Not recorded") : hit.slide_id),
    ),
    h(
      "p.spread",
      {},
      h("span.score", {}, `Score ${hit.score.toFixed(3)}`),
      h("span.quiet", {}, scaleOf(hit)),
    ),
    facts([...names, ...metadataFacts(hit.metadata, collection.label).slice(0, MOST_FACTS)]),
  );
  const tile = picture([pictureUrl(hit.slide_id, boxOf(hit), 448)]);
  return h(
    "li",
    {},
    h("a.card", { href: hitAddress(hit) }, h("span.rank", {}, hit.rank), tile, caption),
  );
}

function tally(hits, by, open) {
  const counts = new Map();
  for (const { metadata } of hits) {
    const diagnosis = own(metadata, collection.label) ?? "Not recorded";
    counts.set(diagnosis, (counts.get(diagnosis) ?? 0) + 1);
  }
  const rows = [...counts].sort((a, b) => b[1] - a[1]);
  const cases = new Set(hits.map((hit) => hit.case_id)).size;
  const among = `${count(hits.length, by)}${by === "case" ? "" : ` of ${count(cases, "case")}`}`;
  return h(
    "details.summary",
    { open },
    h("summary", {}, `${heading(collection.label)} among the ${among}`),
    bars(rows.map(([name, number]) => [name, number / hits.length, number])),
    h(
      "p.quiet",
      {},
      "Scores and counts measure resemblance within this collection. They are not probabilities.",
    ),
  );
}

function suggested({ label, suggestions, premise }) {
  const row = (it) => [
    [it.label, h("span.quiet", {}, ` ${count(it.cases, "case")}`)],
    it.probability,
    percent(it.probability),
  ];
  return h(
    "div.suggestions",
    {},
    h("h3", {}, `Suggested ${label.replaceAll("_", " ")}`),
    bars(suggestions.map(row)),
    h("p.quiet", {}, premise),
  );
}

export function gallery(answer, by) {
  const { hits, familiar, suggestions, notes, ranking } = answer;
  const nearest = "No diagnosis is suggested. The hits are only the nearest, and need not resemble it.";
  const verdict = [
    suggestions.length > 0 && suggested(answer),
    notes.map((note) => h(familiar ? "p.quiet" : "h3", {}, note)),
    !familiar && h("p", {}, nearest),
    ranking && h("p.quiet", {}, ranking),
    familiar && collection.label && hits.length > 0 && tally(hits, by, !suggestions.length),
  ];
  return [
    h(familiar ? "section.panel.consult" : "section.panel.consult.stranger", {}, verdict),
    h("ol.cards", {}, hits.map(card)),
  ];
}
