// The search that the address holds: its query, its filters and its ranking.

import { addressOf, go } from "./address.js";
import { boxText, parseBox } from "./api.js";

const USUAL = { k: "12", by: "case", learn: "" };

/** What belongs to one patient, and must not be carried over to the next. */
export const NEW_CASE = { images: [], slide: null, conditions: [] };

export const question = {};

export function readQuestion(asked) {
  const nth = (name, at) => asked.getAll(name)[at] ?? "";
  Object.assign(question, {
    images: asked.getAll("image").map((key, at) => ({
      key,
      crop: parseBox(nth("crop", at)),
      objective: nth("objective", at),
    })),
    slide: asked.get("slide"),
    region: parseBox(asked.get("region")),
    ownCase: asked.has("own"),
    conditions: asked
      .getAll("column")
      .filter(Boolean)
      .map((column, at) => ({ column, operator: nth("is", at), value: nth("value", at) })),
  });
  // Filters are not shown without a query, so none may wait there for the next one.
  if (!hasQuery()) question.conditions = [];
  for (const [name, usual] of Object.entries(USUAL)) question[name] = asked.get(name) ?? usual;
}

/** Goes to the search that differs from this one by `changes`. */
export function ask(changes, options) {
  const { images, slide, region, ownCase, conditions, ...rest } = { ...question, ...changes };
  const pairs = [
    ...images.flatMap(({ key, crop, objective }) => [
      ["image", key],
      ["crop", crop ? boxText(crop) : ""],
      ["objective", objective],
    ]),
    slide !== null && ["slide", slide],
    slide !== null && region && ["region", boxText(region)],
    slide !== null && ownCase && ["own", 1],
    ...(slide === null && !images.length ? [] : conditions).flatMap(({ column, operator, value }) => [
      ["column", column],
      ["is", operator],
      ["value", value],
    ]),
    ...Object.entries(rest).filter(([name, value]) => value !== USUAL[name]),
  ];
  go(addressOf("search", pairs.filter(Boolean)), options);
}

export const hasQuery = () => question.slide !== null || question.images.length > 0;

readQuestion(new URLSearchParams());
