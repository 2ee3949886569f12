// Runs the search that the address names, and again when the collection changes.

import { place } from "./address.js";
import { collection, latestOnly, post, save } from "./api.js";
import { follow, onCollectionChange, patiently, refreshCollection } from "./collection.js";
import { announce, button, byId, count, emptyState, errorState, fill, h, skeletons } from "./dom.js";
import { clearFilters, showFilters } from "./filters.js";
import { gallery, hitAddress } from "./gallery.js";
import * as query from "./query.js";
import { ask, hasQuery, NEW_CASE, question, readQuestion } from "./question.js";

const SETTINGS = ["k", "by", "learn"];
const DOWNLOADS = [
  ["Report", "html", "consult.html"],
  ["CSV", "csv", "hits.csv"],
  ["QuPath", "qupath", "hits.zip"],
];
const ANSWERS_REMEMBERED = 16;

const nextSignal = latestOnly();
/** By revision and address, so that Back is immediate. */
const answers = new Map();
let [shown, answer] = [{}, null];

export const searchRegion = ({ slide_id: slide }, region) =>
  ask({ ...(slide === question.slide ? {} : NEW_CASE), slide, region, ownCase: false });

export const searchTitle = () => (hasQuery() ? `Like ${query.queryNames().join(", ")}` : "Search");

/** The hit at a viewer's place, whatever its rank is now, with its neighbours and the query. */
export async function hitAt(asked) {
  await shown.done?.();
  const hits = answer?.hits ?? [];
  const isAsked = (hit) => ["slide", "at"].every((name) => place(hitAddress(hit)).asked.get(name) === asked.get(name));
  // Tiles that were imported without their places differ only in rank.
  const ranked = Number(asked.get("hit")) - 1;
  const at = hits[ranked] && isAsked(hits[ranked]) ? ranked : hits.findIndex(isAsked);
  if (at < 0) return null;
  const [previous, next] = [hits[at - 1], hits[at + 1]].map((hit) => hit && hitAddress(hit));
  return { hit: hits[at], total: hits.length, previous, next, pictures: query.queryPictures() };
}

const fields = () => [
  ...query.queryFields(),
  ...SETTINGS.map((name) => [name, question[name]]),
  ...question.conditions.map((it) => ["condition", JSON.stringify(it)]),
];

function show(status, ...content) {
  fill(byId("status"), status);
  fill(byId("results"), content);
}

/** What a user who has scrolled away from the hits would otherwise miss. */
function showTrouble(status, ...content) {
  show(status, content);
  const { top, bottom } = byId("status").getBoundingClientRect();
  if (top < 0 || bottom > innerHeight) announce(status);
}

function nothingFound() {
  const filtered = question.conditions.length > 0;
  const othersOnly = question.slide !== null && !question.ownCase;
  return emptyState(
    "Nothing to show",
    `No ${othersOnly ? "other " : ""}case ${filtered ? "meets these filters" : "is in the collection"}.`,
    filtered && button("Clear the filters", clearFilters),
    othersOnly && button("Include its own case", () => ask({ ownCase: true })),
  );
}

function downloads() {
  const download = async (format, name) => {
    try {
      save(await post("consult", [...fields(), ["format", format]]), name);
    } catch (error) {
      announce(error.message, { problem: "Not saved." });
    }
  };
  const buttons = DOWNLOADS.map(([text, ...file]) => button(text, () => download(...file)));
  return h("div.buttons.downloads", { role: "group", "aria-label": "Save" }, "Save", buttons);
}

function showAnswer(found) {
  answer = found;
  const { hits, familiar } = found;
  const warnings = [...found.warnings, hits[0]?.caveat].filter(Boolean);
  const notices = warnings.map((text) => h("p.notice", {}, text));
  query.showSearched(found.queries);
  fill(byId("query-strip"), query.queryPictures());
  if (!hits.length) {
    return showTrouble("No matches", notices, gallery(found, question.by), nothingFound());
  }
  const content = [notices, gallery(found, question.by), downloads()];
  if (familiar) show(count(hits.length, `similar ${question.by}`), content);
  else showTrouble("Nothing like this here", content);
}

/** It leaves the hits alone unless its answer differs. */
async function search(signal) {
  const key = `${collection.revision} ${shown.address}`;
  const fail = (error) => {
    if (signal.aborted) return;
    answer = null;
    fill(byId("query-strip"));
    const retry = () => start(shown.address);
    showTrouble("No results", errorState("The search failed", error, retry));
  };
  if (!hasQuery()) return;
  const unusable = await query.unusableImages();
  if (signal.aborted) return;
  if (unusable.length) {
    const images = question.images.filter(({ key }) => !unusable.includes(key));
    shown = {};
    if (place().name === "search") ask({ images }, { replace: true });
    return;
  }
  try {
    const request = () => post("consult", fields(), signal);
    const found = answers.get(key) ?? (await patiently(request, fail, signal));
    if (signal.aborted) return;
    answers.set(key, found);
    if (answers.size > ANSWERS_REMEMBERED) answers.delete(answers.keys().next().value);
    if (JSON.stringify(found) !== JSON.stringify(answer)) showAnswer(found);
  } catch (error) {
    fail(error);
  }
}

function start(address) {
  const signal = nextSignal();
  // Old hits go at once, so that they are never seen beside a new query.
  answer = null;
  fill(byId("query-strip"));
  show("Searching…", hasQuery() && skeletons(Math.min(question.k, 8)));
  shown = { address, done: follow(() => search(signal), signal) };
}

/** Resolves when the answer is on the page. */
export function showSearch(asked) {
  if (String(asked) !== shown.address) {
    readQuestion(asked);
    byId("search-page").classList.toggle("idle", !hasQuery());
    for (const name of SETTINGS) byId(name).value = question[name];
    query.showQuery();
    showFilters();
    start(String(asked));
    refreshCollection();
  }
  return shown.done();
}

onCollectionChange(() => question.slide !== null && query.showQuery());

byId("new-case").onclick = () => {
  ask(NEW_CASE);
  fill(byId("problems"));
  byId("choose").focus();
};
for (const name of SETTINGS) byId(name).onchange = () => ask({ [name]: byId(name).value });
