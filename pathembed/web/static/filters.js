// Filters drawn from the collection's columns.

import { collection, onCollectionChange } from "./collection.js";
import { announce, button, byId, checkbox, fill, h, heading } from "./dom.js";
import { ask, question } from "./question.js";

const MOST_WITHOUT_FINDER = 8;
const SIGNS = { "=": ":", ">=": " ≥", "<=": " ≤" };
const NUMBER = String.raw`(-?\d+(?:\.\d+)?|-?\.\d+)`;
const ONE_END = new RegExp(`^${NUMBER}$`);
const BOTH_ENDS = new RegExp(String.raw`^${NUMBER}\s*(?:[-–—]|\.\.|to)\s*${NUMBER}$`);

const unfolded = new Set();
/** Each sets one control by the conditions in the address. */
let updates = [];
let drawn;
let complaint;

export const clearFilters = () => drop(() => true);

const change = (unwanted, ...added) =>
  ask({ conditions: [...question.conditions.filter((it) => !unwanted(it)), ...added] });

function drop(unwanted) {
  change(unwanted);
  byId("status").focus();
}

export function showFilters() {
  const { conditions } = question;
  complaint?.remove();
  const chip = (it) => {
    const text = `${heading(it.column)}${SIGNS[it.operator] ?? ` ${it.operator}`} ${it.value}`;
    const properties = { className: "chip", "aria-label": `Remove the filter ${text}` };
    return button(`${text} ×`, () => drop((other) => other === it), properties);
  };
  fill(
    byId("chips"),
    conditions.map(chip),
    conditions.length > 1 && button("Clear all", clearFilters, { className: "link" }),
  );
  fill(byId("filter-count"), conditions.length > 0 && `${conditions.length} on`);
  for (const update of updates) update();
}

/** A field for the column's one condition with this operator. `parse` gives values by operator. */
function field(column, operator, properties, parse = (text) => ({ [operator]: text })) {
  const mine = (it) => it.column === column && it.operator === operator;
  const input = h("input", { name: `${column}${operator}`, ...properties });
  const update = () => (input.value = question.conditions.find(mine)?.value ?? "");
  input.onchange = () => {
    const text = input.value.trim();
    complaint?.remove();
    const values = text ? parse(text) : { [operator]: "" };
    if (!values) return update();
    const added = Object.entries(values).filter(([, value]) => value);
    change(
      (it) => it.column === column && it.operator in values,
      ...added.map(([operator, value]) => ({ column, operator, value })),
    );
    update();
  };
  updates.push(update);
  return input;
}

function range({ name, low, high }) {
  const end = (operator, word, placeholder) => {
    const parse = (text) => {
      const [, from, to] = text.match(BOTH_ENDS) ?? [];
      if (to) return { ">=": from, "<=": to };
      if (ONE_END.test(text)) return { [operator]: text };
      complaint = announce(`${heading(name)} takes a number, or a range such as 40-60. “${text}” is neither.`, {
        problem: "Not filtered.",
      });
    };
    return field(name, operator, { placeholder, "aria-label": `${heading(name)} ${word}` }, parse);
  };
  return h("div.range", {}, end(">=", "from", low), "to", end("<=", "to", high));
}

function choices({ name: column, values }) {
  const rows = values.map(({ value, slides }) => {
    const mine = (it) => it.column === column && it.value === value;
    const toggle = (on) => change(mine, ...(on ? [{ column, operator: "=", value }] : []));
    const text = h("span", {}, column === "magnification" && +value ? `${value}×` : value);
    const row = checkbox([text, h("span.quiet", { title: "Slides" }, slides)], false, toggle);
    row.firstChild.name = JSON.stringify([column, value]);
    updates.push(() => (row.firstChild.checked = question.conditions.some(mine)));
    return row;
  });
  const finder = h("input", {
    type: "search",
    name: `${column}?`,
    placeholder: "Find",
    "aria-label": `Find a value of ${heading(column)}`,
  });
  finder.oninput = () => {
    const wanted = finder.value.toLowerCase();
    rows.forEach((row, at) => (row.hidden = !values[at].value.toLowerCase().includes(wanted)));
  };
  return [rows.length > MOST_WITHOUT_FINDER && finder, h("div.choices", {}, rows)];
}

function controls(column) {
  if (column.low !== null) return range(column);
  if (column.values.length) return choices(column);
  return field(column.name, "=", { placeholder: "Exactly", "aria-label": heading(column.name) });
}

function showColumns() {
  updates = [];
  const useful = collection.columns.filter(
    ({ name, values }) => name !== "magnification" || values.length !== 1,
  );
  useful.sort((a, b) => (b.name === collection.label) - (a.name === collection.label));
  const sections = useful.map((column) => {
    const { name } = column;
    const section = h(
      "details",
      { open: unfolded.has(name) },
      h("summary", {}, heading(name)),
      controls(column),
    );
    section.ontoggle = () => unfolded[section.open ? "add" : "delete"](name);
    return section;
  });
  const none = "This collection has no metadata to filter by.";
  fill(byId("columns"), sections.length ? sections : h("p.quiet", {}, none));
}

onCollectionChange(() => {
  const [columns, focused] = [JSON.stringify(collection.columns), document.activeElement];
  if (columns === drawn) return;
  if (!drawn) unfolded.add(collection.label);
  drawn = columns;
  // A field that is taken away while it is typed in would count as changed.
  if (byId("columns").contains(focused)) focused.onchange = null;
  showColumns();
  showFilters();
  const again = [...byId("columns").querySelectorAll("input")].find((it) => it.name === focused.name);
  again?.focus({ preventScroll: true });
  if (again && again.type !== "checkbox") again.value = focused.value;
  again?.oninput?.();
});

byId("filters").open = matchMedia("(min-width: 801px)").matches;
