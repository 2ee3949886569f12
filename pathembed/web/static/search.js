// Runs a search whenever the query, the filters or the ranking change.

import { latestOnly, post } from "./api.js";
import { refreshQuietly } from "./collection.js";
import { button, byId, count, emptyState, errorState, fill, skeletons } from "./dom.js";
import { clearFilters, conditions, onFiltersChange } from "./filters.js";
import { gallery, hitAddress } from "./gallery.js";
import * as query from "./query.js";

const nextSignal = latestOnly();
let hits = [];

export function searchRegion(slide, region) {
  query.setRegion(slide, region);
  location.hash = "search";
  scrollTo(0, 0);
}

/** The hit that a viewer's address names, with its neighbours' addresses and the query. */
export function hitAt(asked) {
  const at = Number(asked.get("hit")) - 1;
  if (!hits[at] || hitAddress(hits[at]) !== `#view?${asked}`) return null;
  const [previous, next] = [hits[at - 1], hits[at + 1]].map((hit) => hit && hitAddress(hit));
  return { hit: hits[at], total: hits.length, previous, next, pictures: query.queryPictures() };
}

function show(status, ...content) {
  fill(byId("status"), status);
  fill(byId("results"), content);
}

function nothingFound() {
  const [filtered, othersOnly] = [conditions().length > 0, query.leavesOutOwnCase()];
  return emptyState(
    "Nothing to show",
    `No ${othersOnly ? "other " : ""}case ${filtered ? "meets these filters" : "is in the collection"}.`,
    filtered && button("Clear the filters", clearFilters),
    othersOnly && button("Include its own case", query.includeOwnCase),
  );
}

async function search() {
  const [signal, fields, by, k] = [
    nextSignal(),
    query.queryFields(),
    byId("by").value,
    byId("k").value,
  ];
  byId("search-page").classList.toggle("idle", !query.hasQuery());
  // Old hits go at once, so that they are never seen beside a new query.
  hits = [];
  show("Searching…", skeletons(Math.min(k, 8)));
  if (!query.hasQuery() || !fields) return;
  try {
    const settings = [
      ["k", k],
      ["by", by],
      ...conditions().map((it) => ["condition", JSON.stringify(it)]),
    ];
    const [found] = await Promise.all([
      post("search", [...fields, ...settings], signal),
      refreshQuietly(),
    ]);
    if (signal.aborted) return;
    hits = found;
    const status = [count(hits.length, `similar ${by}`), hits[0]?.caveat].filter(Boolean);
    if (hits.length) show(status.join(". "), gallery(hits, by));
    else show("No matches", nothingFound());
  } catch (error) {
    if (!signal.aborted) show("No results", errorState("The search failed", error, search));
  }
}

query.onQueryChange(search);
onFiltersChange(search);
byId("k").onchange = byId("by").onchange = search;
