// The flags of `qc` on the slides' cards, and the inputs that failed.

import { get } from "./api.js";
import { patiently } from "./collection.js";
import { byId, count, facts, fill, h } from "./dom.js";

const WORDS = {
  failed: () => "Failed",
  empty: () => "Empty",
  duplicate: ({ duplicate_of: [first, ...others] }) => `Duplicate of ${first}${others.length ? " and others" : ""}`,
  blurred: ({ blurred }) => `${Math.round(100 * blurred)}% out of focus`,
  ink: () => "Ink",
  outlier: () => "Unlike the others",
};
let flagged = new Map();

function fillFlags(area) {
  const found = flagged.get(area.dataset.slide);
  fill(area, found?.flags.map((flag) => h("span", { title: found.reason ?? "" }, WORDS[flag](found))));
}

export function flagsOf(slide) {
  const area = h("p.flags");
  area.dataset.slide = slide;
  fillFlags(area);
  return area;
}

/** Only the failed inputs with the words in `find` are listed. */
export async function showFlags(find, signal) {
  const area = byId("failures");
  try {
    const rows = await patiently(() => get("quality", { flagged: true }, signal), () => {}, signal);
    if (signal.aborted) return;
    flagged = new Map(rows.map((it) => [it.slide_id, it]));
    byId("slide-list").querySelectorAll(".flags").forEach(fillFlags);
    const words = find.toLowerCase().split(/\s+/);
    const isFound = (it) => words.every((word) => `${it.slide_id}\n${it.case_id ?? ""}`.toLowerCase().includes(word));
    const failed = rows.filter((it) => it.flags.includes("failed") && isFound(it)).map((it) => [it.slide_id, it.reason]);
    const title = h("summary", {}, `${count(failed.length, "slide")} failed`);
    const open = Boolean(find.trim() || area.firstChild?.open);
    fill(area, failed.length > 0 && h("details.notice", { open }, title, facts(failed)));
  } catch (error) {
    if (!signal.aborted) fill(area, h("p.notice", {}, `The slides have not been checked. ${error.message}`));
  }
}
