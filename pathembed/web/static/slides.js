// The list of slides, with the tiles taken from each, its flags and the model's score.

import { addressOf, go, place } from "./address.js";
import { get, imageUrl, latestOnly, pictureUrl } from "./api.js";
import { collection, follow, patiently, refreshCollection } from "./collection.js";
import {
  button,
  byId,
  count,
  emptyState,
  errorState,
  facts,
  fill,
  h,
  own,
  skeletons,
} from "./dom.js";
import { picture } from "./picture.js";
import { flagsOf, showFlags } from "./quality.js";
import { briefVerdict, heatmapKey, noScore, thresholdNote } from "./scores.js";

const PAGE = 24;
const SCORED_AT_ONCE = 4;
const TYPING_MS = 250;
const nextSignal = latestOnly();
let [list, shown] = [{ find: "", page: 1, show: "tiles", sort: "id" }, {}];
let typing;

const showsHeatmaps = () => Boolean(collection.model) && list.show === "heatmap";

function turnTo(changes, options) {
  const { find, page, show, sort } = { ...list, ...changes };
  const pairs = [
    find && ["find", find],
    page > 1 && ["page", page],
    show !== "tiles" && ["show", show],
    sort !== "id" && ["sort", sort],
  ];
  go(addressOf("slides", pairs.filter(Boolean)), options);
}

export const slidesTitle = () =>
  ["Slides", list.find && ` with “${list.find}”`, list.page > 1 ? `, page ${list.page}` : ""].join("");

function card({ slide_id: slide, case_id: caseId, kind, tiles, metadata }, scoreArea) {
  const marked = imageUrl(showsHeatmaps() ? "heatmap/picture" : "tiles/picture", { slide });
  const sources = [kind !== "patch" && marked, pictureUrl(slide, null, 448)].filter(Boolean);
  const diagnosis = own(metadata, collection.label);
  const pairs = [
    caseId !== slide && ["Case", caseId],
    ["Tiles", tiles ? tiles.toLocaleString("en") : "None taken"],
  ];
  const caption = h(
    "div.caption",
    {},
    h("h2", {}, slide),
    diagnosis && h("p", {}, diagnosis),
    facts(pairs.filter(Boolean)),
    flagsOf(slide),
    scoreArea,
  );
  return h(
    "li",
    {},
    h("a.card", { href: `#view?${new URLSearchParams({ slide })}` }, picture(sources), caption),
  );
}

async function showScores(areas, signal) {
  const waiting = [...areas.keys()];
  while (waiting.length && !signal.aborted) {
    const ids = waiting.splice(0, SCORED_AT_ONCE);
    try {
      const request = () => get("scores", ids.map((id) => ["slide", id]), signal);
      const scores = await patiently(request, () => {}, signal);
      for (const id of ids) fill(areas.get(id), noScore());
      for (const score of scores) fill(areas.get(score.slide_id), briefVerdict(score));
    } catch (error) {
      for (const id of ids)
        fill(areas.get(id), h("p.notice.error", {}, `No score. ${error.message}`));
    }
  }
}

function showKey() {
  const { model } = collection;
  byId("shown-choice").hidden = !model;
  const key = showsHeatmaps()
    ? [
        heatmapKey(model.positive ?? "the predicted class"),
        h("p", {}, "Relative to each slide’s strongest tile."),
      ]
    : h("p", {}, "The tiles that were taken are outlined.");
  fill(byId("slide-key"), key, model && thresholdNote());
}

function showPager(total) {
  const offset = (list.page - 1) * PAGE;
  const turn = (text, page) => {
    const onclick = () => {
      turnTo({ page });
      byId("slide-count").focus();
    };
    return button(text, onclick, { disabled: page < 1 || (page - 1) * PAGE >= total });
  };
  const span = `${offset + 1} to ${Math.min(offset + PAGE, total)} of ${total.toLocaleString("en")}`;
  fill(
    byId("pager"),
    total > PAGE && [turn("← Previous", list.page - 1), h("span", {}, span), turn("Next →", list.page + 1)],
  );
}

/** Cards that would be the same stay, with their pictures and the focus. */
async function listSlides(signal) {
  const [{ find, page, sort }, area] = [list, byId("slide-list")];
  const fail = (error) => {
    if (signal.aborted) return;
    shown.cards = null;
    fill(area, errorState("The slides cannot be listed", error, () => start(shown.address)));
  };
  try {
    const request = () => get("slides", { find, sort, offset: (page - 1) * PAGE, limit: PAGE }, signal);
    const { total, slides } = await patiently(request, fail, signal);
    if (signal.aborted) return;
    if (total && !slides.length) {
      shown = {};
      if (place().name === "slides") turnTo({ page: Math.ceil(total / PAGE) }, { replace: true });
      return;
    }
    fill(byId("slide-count"), count(total, "slide"));
    const cards = JSON.stringify([slides, total > 0, collection.label]);
    if (cards !== shown.cards) showCards(slides, signal);
    if (total !== shown.total) showPager(total);
    Object.assign(shown, { cards, total });
  } catch (error) {
    fail(error);
  }
}

function showCards(slides, signal) {
  const scored = slides.filter((slide) => collection.model && slide.tiles);
  const areas = new Map(scored.map((it) => [it.slide_id, h("div.verdict", {}, h("p.quiet", {}, "Scoring…"))]));
  const cards = slides.map((slide) => card(slide, areas.get(slide.slide_id)));
  const none = emptyState("No stored slide found", `No id, case or metadata holds “${list.find}”.`);
  fill(byId("slide-list"), cards.length ? h("ul.cards", {}, cards) : none);
  showScores(areas, signal);
}

function start(address) {
  const signal = nextSignal();
  showKey();
  showPager(0);
  fill(byId("slide-list"), skeletons(8));
  shown = { address, done: follow(() => listSlides(signal), signal) };
  follow(() => showFlags(list.find, signal), signal);
}

/** Resolves when the list is on the page. */
export function showSlides(asked) {
  if (String(asked) !== shown.address) {
    const page = Math.max(1, Number.parseInt(asked.get("page")) || 1);
    const sort = asked.get("sort") === "quality" ? "quality" : "id";
    list = { find: asked.get("find") ?? "", page, show: asked.get("show") ?? "tiles", sort };
    clearTimeout(typing);
    [byId("find").value, byId("shown").value, byId("sort").value] = [list.find, list.show, sort];
    start(String(asked));
    refreshCollection();
  }
  return shown.done();
}

export function leaveSlides() {
  nextSignal();
  clearTimeout(typing);
  shown = {};
}

byId("shown").onchange = () => turnTo({ show: byId("shown").value });
byId("sort").onchange = () => turnTo({ sort: byId("sort").value, page: 1 });
byId("find").oninput = () => {
  const find = () =>
    place().name === "slides" && turnTo({ find: byId("find").value, page: 1 }, { replace: true });
  clearTimeout(typing);
  typing = setTimeout(find, TYPING_MS);
};
