// Beside a slide: its classes of tissue, its blur, and the boxes that teach the classes.

import { discard, get, latestOnly, post } from "./api.js";
import { collection, follow, onCollectionChange, patiently } from "./collection.js";
import { swatch } from "./colouring.js";
import { announce, button, fill, h } from "./dom.js";
import { boundsOf, classLayer, namedOutline } from "./map.js";
import { layerSwitch } from "./viewer-details.js";

/** Kept from slide to slide, so that one class is not spelt in two ways. */
const names = new Set();
let lastName = "";

function legend({ names: known, colours, shares, note }) {
  const row = (name, number) => {
    const figure = h("span.quiet", {}, `${+(100 * shares[number]).toFixed(1)}%`);
    return h("li", {}, h("p", {}, swatch(colours[number]), h("span", {}, name), figure));
  };
  return [h("ul.legend", {}, known.map(row)), note && h("p.quiet", {}, note)];
}

function overlayControl(text, path, { map, slide: { slide_id: slide }, signal, settings }) {
  const [key, nextSignal] = [h("div"), latestOnly()];
  let drawn = {};
  const show = (tiles) => {
    const content = JSON.stringify(tiles);
    if (content === drawn.content) return;
    drawn.layer?.remove();
    drawn = tiles ? { content, layer: classLayer(tiles).addTo(map) } : {};
    map.getContainer().classList.toggle(`under-${path}`, Boolean(tiles));
    fill(key, tiles && legend(tiles));
  };
  const toggle = (on) => {
    const shown = AbortSignal.any([signal, nextSignal()]);
    const fail = (error) => {
      if (shown.aborted) return;
      show(null);
      fill(key, h("p.notice", {}, error.message));
    };
    const draw = async () => {
      const tiles = await patiently(() => get(path, { slide }, shown), fail, shown);
      if (!shown.aborted) show(tiles);
    };
    if (on) follow(() => draw().catch(fail), shown);
    else show(null);
  };
  return h("div.stack", {}, layerSwitch(text, path, settings, toggle), key);
}

/** `view.onDraw(on)` is told when drawing starts and ends. `view.inView()` is the visible box. */
export function tissueSection(view) {
  const [{ map, signal, onDraw, inView }, slide] = [view, view.slide.slide_id];
  const [list, trouble, known] = [h("ul.boxes"), h("div", { role: "alert" }), h("datalist", { id: "class-names" })];
  const name = h("input", { id: "class-name", value: lastName, placeholder: "tumour", maxLength: 100 });
  name.setAttribute("list", known.id);
  const undoing = h("p.spread.undo", { role: "status" });
  let [outlines, listed, changes] = [[], null, Promise.resolve()];

  function show(boxes) {
    if (signal.aborted || JSON.stringify(boxes) === listed) return;
    listed = JSON.stringify(boxes);
    for (const it of outlines) it.remove();
    outlines = boxes.filter((it) => !it.stale).map((it) => namedOutline(it.box, it.label).addTo(map));
    for (const it of [...Object.keys(collection.tissue_classes), ...boxes.map((box) => box.label)]) names.add(it);
    fill(known, [...names].map((value) => h("option", { value })));
    const row = ({ id, label, box, stale }) =>
      h(
        "li.spread",
        {},
        button(stale ? `${label} (of an earlier scan)` : label, () => map.fitBounds(boundsOf(box).pad(0.5)), { className: "link" }),
        button("Delete", () => remove({ id, label, box, stale }), { "aria-label": `Delete the box ${label}` }),
      );
    fill(list, boxes.map(row));
  }

  // In turn, as each answer is the whole list. None is aborted: a box that was drawn is kept.
  function inTurn(request, then = () => {}) {
    const succeed = (boxes) => {
      show(boxes);
      then(boxes);
    };
    changes = changes.then(request).then(succeed, (error) => fill(trouble, h("p.notice.error", {}, error.message)));
    return changes;
  }

  /** `undo(boxes)` is the request that takes it back, given the list after it. */
  function change(request, done, undo) {
    fill(trouble);
    fill(undoing);
    const offerUndo = (boxes) =>
      fill(undoing, h("span.quiet", {}, done), undo && button("Undo", () => change(() => undo(boxes), "Undone.")));
    const tellIfLeft = (error) => {
      if (signal.aborted) announce(error.message, { problem: `The boxes of ${slide} are not changed.` });
      throw error;
    };
    inTurn(() => request().catch(tellIfLeft), offerUndo);
  }

  const store = (box, label) => post("boxes", [["region", box], ["label", label]], undefined, { slide });
  const erase = (id) => discard("boxes", { slide, box: id });

  // A box of an earlier scan cannot be put back, as it would count for this one.
  const remove = ({ id, label, box, stale }) =>
    change(() => erase(id), `Deleted ${label}.`, !stale && (() => store(box, label)));

  function isNamed() {
    lastName = name.value.trim();
    fill(trouble, !lastName && h("p.notice", {}, "First name the tissue that the boxes will hold."));
    if (!lastName) name.focus();
    return Boolean(lastName);
  }

  function add(box) {
    if (!box || !isNamed()) return;
    const label = lastName;
    change(() => store(box, label), `Added ${label}.`, (boxes) => erase(boxes.at(-1).id));
  }

  const isDrawing = () => draw.ariaPressed === "true";
  const setDrawing = (on) => {
    draw.ariaPressed = on;
    fill(draw, on ? "Stop drawing" : "Draw boxes");
    onDraw(on);
  };
  const draw = button("Draw boxes", () => setDrawing(!isDrawing() && isNamed()), { "aria-pressed": false });
  follow(() => inTurn(() => get("boxes", { slide }, signal)), signal);
  const classes = overlayControl("Show the tissue classes", "tissue", view);
  const offerClasses = () => (classes.hidden = !Object.keys(collection.tissue_classes).length);
  onCollectionChange(offerClasses, { signal });
  offerClasses();
  const section = h(
    "section",
    {},
    h("h2", {}, "Tissue"),
    classes,
    overlayControl("Mark what is out of focus", "blur", view),
    h("label.stack", {}, h("span.quiet", {}, "To teach a class, name it and draw boxes over it"), name),
    known,
    h("div.buttons.even", {}, draw, button("Box this view", () => add(inView()))),
    trouble,
    list,
    undoing,
  );
  // The list moves after a click, so the second click of a double one would land on another button.
  const once = (click) => click.detail > 1 && click.target.closest("button") && click.stopPropagation();
  section.addEventListener("click", once, { capture: true });
  return { section, add, isDrawing, stop: () => isDrawing() && setDrawing(false) };
}
