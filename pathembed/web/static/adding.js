// Images that are dropped, pasted, chosen or photographed become the query.

import { collection, onCollectionChange } from "./collection.js";
import { announce, byId, fill } from "./dom.js";
import { admit, bytesOf } from "./image-cards.js";
import { ask, NEW_CASE, question } from "./question.js";

// Room for the form's other fields.
const FORM_BYTES = 100_000;

function addImages(files) {
  if (!files.length || !collection.takes_images) return;
  const [{ limits }, images] = [collection, [...question.images]];
  fill(byId("problems"));
  for (const file of files) {
    const bytes = images.reduce((sum, { key }) => sum + bytesOf(key), file.size + FORM_BYTES);
    if (images.length < limits.images && bytes <= limits.request_bytes) {
      images.push({ key: admit(file), crop: null, objective: "" });
    } else {
      const most = `${limits.images} images or ${limits.request_bytes / 1e6} MB`;
      announce(`${file.name} would take the query over ${most}.`, { problem: "Not added." });
    }
  }
  if (images.length > question.images.length) ask({ ...(question.slide === null ? {} : NEW_CASE), images });
}

for (const [trigger, input] of [
  ["choose", "files"],
  ["take-photo", "camera"],
]) {
  byId(trigger).onclick = () => byId(input).click();
  byId(input).onchange = ({ target }) => {
    addImages([...target.files]);
    target.value = "";
  };
}
addEventListener("paste", (event) => addImages([...event.clipboardData.files]));
addEventListener("dragover", (event) => {
  if (!event.dataTransfer.types.includes("Files")) return;
  event.preventDefault();
  document.body.classList.add("dropping");
});
addEventListener(
  "dragleave",
  (event) => event.relatedTarget || document.body.classList.remove("dropping"),
);
addEventListener("drop", (event) => {
  document.body.classList.remove("dropping");
  if (event.dataTransfer.files.length) event.preventDefault();
  addImages([...event.dataTransfer.files]);
});

onCollectionChange(() => {
  const { limits, takes_images: takesImages } = collection;
  byId("dropzone").hidden = !takesImages;
  byId("no-images").hidden = takesImages;
  fill(
    byId("limits"),
    `JPEG, PNG, HEIC, TIFF or WebP of up to ${limits.image_pixels / 1e6} megapixels, or slides; `,
    `${limits.request_bytes / 1e6}\u00a0MB in all. The server keeps no image; this browser does, for 12 hours.`,
  );
});
