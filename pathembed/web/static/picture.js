// Pictures from the server. One that is missed in an outage appears when the server is back,
// and one of a slide that had moved appears after `relink`.

import { failureOf } from "./api.js";
import { onCollectionChange, serverAnswers } from "./collection.js";
import { fill, h } from "./dom.js";

const MOST_UNEXPLAINED = 3;

/** A frame that shows the first of `sources` that loads. */
export function picture(sources, alt = "") {
  const frame = h("div.picture");
  let unexplained = 0;

  function load([source, ...others]) {
    const image = h("img", { alt, loading: "lazy" });
    image.onload = () => frame.classList.remove("loading");
    image.onerror = () => (others.length ? load(others) : explain(source));
    frame.classList.add("loading");
    fill(frame, image);
    image.src = source;
  }

  async function explain(source) {
    frame.classList.remove("loading");
    fill(frame, h("span.quiet", {}, "No picture"));
    const error = await failureOf(source);
    frame.title = error?.message ?? "";
    const isLasting = error ? !error.passing : ++unexplained > MOST_UNEXPLAINED;
    await (isLasting ? new Promise((resolve) => onCollectionChange(resolve, { once: true })) : serverAnswers());
    if (isLasting && !frame.isConnected) return;
    frame.title = "";
    load(sources);
  }

  load(sources);
  return frame;
}
