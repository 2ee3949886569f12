// The query's images: each one's file, its preview, and the card on which it is cropped.

import { boxText, post } from "./api.js";
import { patiently } from "./collection.js";
import { cropEditor } from "./crop.js";
import { announce, button, count, fill, h } from "./dom.js";
import { keep, newKey, recall } from "./kept-images.js";
import { ask, question } from "./question.js";

const OBJECTIVES = [2, 4, 5, 10, 20, 40, 60, 100];

const entries = new Map();

export const bytesOf = (key) => entries.get(key)?.size ?? 0;

/** The file is read at once, as it may be renamed or deleted before the next search. */
export function admit(file) {
  const [key, { name, size }] = [newKey(), file];
  const read = async () => {
    const bytes = await file.arrayBuffer().catch(() => {
      throw new Error(`${name} cannot be read. It may have been moved, or be a folder.`);
    });
    await keep(key, { name, bytes });
    return { name, bytes };
  };
  entries.set(key, load({ key, name, size }, read));
  return key;
}

/** Its `ready` resolves to whether the image can be searched with. */
export function entryOf(key) {
  const read = async () => {
    const kept = await recall(key);
    if (kept) return kept;
    throw new Error("This browser no longer has an image of that search. Add it again.");
  };
  if (!entries.has(key)) entries.set(key, load({ key, name: "Image" }, read));
  return entries.get(key);
}

export function cardTitle(name, remove) {
  const removal = button("Remove", remove, { className: "link", "aria-label": `Remove ${name}` });
  return h("div.query-title", {}, h("strong", { title: name }, name), removal);
}

function load(entry, read) {
  const status = h("span.quiet", {}, "Reading the image…");
  const show = (...content) => fill(entry.card, cardTitle(entry.name, remove), content);
  const remove = () => {
    ask({ images: question.images.filter(({ key }) => key !== entry.key) });
    document.getElementById("choose").focus();
  };
  const prepare = async () => {
    const { name, bytes } = await read();
    Object.assign(entry, { name, size: bytes.byteLength, file: new File([bytes], name) });
    const wait = () => fill(status, "Kept until the server is back…");
    entry.preview = await patiently(() => post("preview", [["image", entry.file]]), wait);
    show(editorOf(entry));
    await entry.image.decode();
    return true;
  };
  entry.card = h("div.query-card");
  show(h("div.picture.loading", {}, status));
  entry.ready = prepare().catch((error) => {
    announce(error.message, { problem: "Not added." });
    return false;
  });
  return entry;
}

/** Gives the entry `update`, to show its settings, and `showSearched`, for the tiles encoded. */
function editorOf(entry) {
  const { key, name, preview } = entry;
  const change = (values) =>
    ask({ images: question.images.map((it) => (it.key === key ? { ...it, ...values } : it)) });
  const [caption, doubt] = [h("span.quiet"), h("p.notice", { hidden: true })];
  const describe = (crop, tiles = 0) => {
    const found = preview.eyepiece && crop === preview.crop ? "Eyepiece found. " : "";
    const cut = tiles ? ` in ${count(tiles, "tile")}` : "";
    fill(caption, `${found}Searching ${crop.width} × ${crop.height} px${cut}`);
  };
  const editor = cropEditor(preview, name, (crop, settled) =>
    settled ? change({ crop }) : describe(crop),
  );
  const resetCrop = () => {
    editor.frame.focus();
    change({ crop: null });
  };
  const reset = button("Reset crop", resetCrop, { className: "link" });
  const options = OBJECTIVES.map((power) => h("option", { value: power }, `${power}×`));
  const objective = h("select", {}, h("option", { value: "" }, "Not known"), options);
  objective.onchange = () => change({ objective: objective.value });

  entry.image = editor.image;
  entry.update = (settings) => {
    entry.crop = settings.crop ?? preview.crop;
    editor.set(entry.crop);
    [objective.value, reset.hidden] = [settings.objective, !settings.crop];
    entry.showSearched({ tiles: [] });
  };
  entry.showSearched = (searched) => {
    const tiles = searched.tiles.filter((tile) => boxText(tile) !== boxText(entry.crop));
    editor.outline(tiles);
    describe(entry.crop, tiles.length);
    fill(doubt, searched.doubt);
    doubt.hidden = !searched.doubt;
  };
  entry.update(question.images.find((it) => it.key === key) ?? { objective: "" });
  return [
    editor.element,
    h("div.spread", {}, caption, reset),
    doubt,
    !preview.slide && h("label.spread", {}, "Objective", objective),
  ];
}

export function croppedPicture({ image, preview, crop }) {
  const scale = image.naturalWidth / preview.width;
  const [x, y, width, height] = [crop.x, crop.y, crop.width, crop.height].map((it) => it * scale);
  const canvas = h("canvas", {
    width: Math.ceil(width),
    height: Math.ceil(height),
    role: "img",
    "aria-label": "The query",
  });
  canvas.getContext("2d").drawImage(image, x, y, width, height, 0, 0, canvas.width, canvas.height);
  return h("div.picture", {}, canvas);
}
