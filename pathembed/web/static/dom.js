// Building elements. Text only ever becomes a text node, so no id or value can be markup.

const ANNOUNCED_MS = 4000;

export const byId = (id) => document.getElementById(id);

/** `h("a.card", {href}, "text", child)`. Children that are null, false or "" are left out. */
export function h(selector, properties = {}, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag);
  element.classList.add(...classes);
  for (const [name, value] of Object.entries(properties)) {
    if (name === "role" || name.startsWith("aria-")) element.setAttribute(name, value);
    else element[name] = value;
  }
  fill(element, ...children);
  return element;
}

export function fill(element, ...children) {
  element.replaceChildren(...children.flat(Infinity).filter((child) => child || child === 0));
}

export const button = (text, onclick, properties = {}) =>
  h("button", { type: "button", onclick, ...properties }, text);

export function checkbox(text, checked, onChange) {
  const input = h("input", { type: "checkbox", checked, onchange: () => onChange(input.checked) });
  return h("label.check", {}, input, text);
}

export const count = (number, noun) =>
  `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;

export const heading = (column) => column[0].toUpperCase() + column.slice(1).replaceAll("_", " ");

export const length = (um) =>
  um >= 1000 ? `${+(um / 1000).toFixed(1)} mm` : `${Math.round(um)} µm`;

/** A value by a name that users chose, such as `constructor`. */
export const own = (object, name) => (Object.hasOwn(object, name) ? object[name] : undefined);

export const clamp = (value, low, high) => Math.min(Math.max(value, low), high);

export const facts = (pairs) =>
  h(
    "dl.facts",
    {},
    pairs.map(([name, value]) => [h("dt", {}, name), h("dd", {}, value)]),
  );

/** A slide's columns as facts, less the one that is its title. */
export const metadataFacts = (metadata, without) =>
  Object.entries(metadata)
    .filter(([name]) => name !== without)
    .map(([name, value]) => [heading(name), value]);

/** Rows of name, share and figure. */
export function bars(rows) {
  const row = ([name, share, figure]) => {
    const bar = h("span");
    bar.style.width = `${100 * share}%`;
    return h("li", {}, h("span", {}, name), h("strong", {}, figure), h("span.bar", {}, bar));
  };
  return h("ul.bars", {}, rows.map(row));
}

/** Never 0% or 100%, which no model knows. */
export function percent(probability) {
  if (probability > 0.99) return ">99%";
  return probability < 0.01 ? "<1%" : `${Math.round(100 * probability)}%`;
}

/** A message that is seen wherever the page is scrolled to. A problem stays until dismissed. */
export function announce(text, { problem = "" } = {}) {
  const message = h("p.notice", {}, h("span", {}, problem && h("strong", {}, `${problem} `), text));
  if (problem) {
    message.classList.add("error");
    message.append(button("Dismiss", () => message.remove(), { className: "link" }));
  } else {
    setTimeout(() => message.remove(), ANNOUNCED_MS);
  }
  byId(problem ? "problems" : "news")[problem ? "append" : "replaceChildren"](message);
  return message;
}

export const emptyState = (title, text, ...actions) =>
  h("div.state", {}, h("h3", {}, title), h("p", {}, text), h("div.buttons", {}, actions));

export function errorState(title, error, retry) {
  const state = emptyState(title, error.message, retry && button("Try again", retry));
  state.classList.add("error");
  state.setAttribute("role", "alert");
  return state;
}

export function skeletons(number) {
  const card = () => h("li.card.skeleton", {}, h("div.picture.loading"), h("div.caption"));
  return h("ul.cards", { "aria-hidden": true }, Array.from({ length: number }, card));
}
