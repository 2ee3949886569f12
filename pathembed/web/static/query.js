// What is searched with: images, or a region of a stored slide.

import { collection, get, pictureUrl } from "./api.js";
import { byId, checkbox, fill, h, length } from "./dom.js";
import { cardTitle, croppedPicture, entryOf } from "./image-cards.js";
import { picture } from "./picture.js";
import { ask, question } from "./question.js";

let stored = {};

const entries = () => question.images.map(({ key }) => entryOf(key));

export const queryNames = () =>
  question.slide === null ? entries().map(({ name }) => name) : [question.slide];

/** Waits until the images are read, and gives the keys of those that cannot be used. */
export async function unusableImages() {
  const all = entries();
  const usable = await Promise.all(all.map(({ ready }) => ready));
  return all.filter((_, at) => !usable[at]).map(({ key }) => key);
}

export function queryFields() {
  const { images, slide, region, ownCase } = question;
  if (slide !== null) {
    return Object.entries({ slide, region: region ?? "", include_own_case: ownCase });
  }
  return images.flatMap(({ key, crop, objective }) =>
    Object.entries({ images: entryOf(key).file, crop: crop ?? "", objective }),
  );
}

/** Small pictures of the query, to set beside the hits. */
export const queryPictures = () =>
  question.slide === null
    ? entries().filter(({ crop }) => crop).map(croppedPicture)
    : [picture([pictureUrl(question.slide, question.region, 512)], "The query")];

export const showSearched = (queries) =>
  entries().forEach((entry, at) => entry.showSearched(queries[at]));

function regionCard({ slide, region, ownCase }) {
  const key = JSON.stringify([slide, region]);
  if (stored.key !== key) {
    const caption = h("p.quiet", {}, region ? "The tiles under a region" : "The whole image");
    const measure = ({ mpp }) => {
      const size = (px) => (mpp ? length(px * mpp) : `${px} px`);
      caption.append(` of ${size(region.width)} × ${size(region.height)}`);
    };
    // If this fails, so does the search, which says why.
    if (region) get("slide", { slide }).then(measure, () => {});
    const remove = () => {
      ask({ slide: null });
      byId("choose").focus();
    };
    const card = h(
      "div.query-card",
      {},
      cardTitle(slide, remove),
      h("div.picture"),
      caption,
      checkbox("Include its own case", ownCase, (on) => ask({ ownCase: on })),
    );
    stored = { key, card };
  }
  if (stored.revision !== collection.revision) {
    stored.revision = collection.revision;
    stored.card.children[1].replaceWith(picture([pictureUrl(slide, region, 640)], "The region that is searched with"));
  }
  stored.card.querySelector("input").checked = ownCase;
  return stored.card;
}

export function showQuery() {
  for (const image of question.images) entryOf(image.key).update?.(image);
  const cards = question.slide === null ? entries().map(({ card }) => card) : [regionCard(question)];
  const list = byId("queries");
  // Cards that stay are not moved, so that they keep the focus.
  if (cards.length !== list.children.length || cards.some((it, at) => it !== list.children[at])) {
    fill(list, cards);
  }
}
