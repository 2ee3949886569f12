// Calls to the server.

const DOWNLOAD_MS = 60_000;

/** What the server last said of the collection, with its `revision`. collection.js fills it. */
export const collection = {};

export const boxText = ({ x, y, width, height }) => [x, y, width, height].join();

export function parseBox(text) {
  const [x, y, width, height] = (text ?? "").split(",").map(Number);
  return width > 0 && height > 0 && Number.isFinite(x + y) ? { x, y, width, height } : null;
}

const url = (path, query = {}) => `api/${path}?${new URLSearchParams(query)}`;

/** A browser shows an image from memory if it knows the address, so each revision has its own. */
export const imageUrl = (path, query) => url(path, { ...query, revision: collection.revision });

export const pictureUrl = (slide, region, size) =>
  imageUrl("picture", { slide, size, ...(region && { region: boxText(region) }) });

/** Where a hit lies on its slide, if that is known. */
export const boxOf = ({ x, y, size_px: side }) =>
  x !== null && side ? { x, y, width: side, height: side } : null;

/** A failure that may pass by itself is `passing`. */
const failure = (message, passing) => Object.assign(new Error(message), { passing });

async function call(address, options) {
  const unreachable = () => {
    throw failure("The server cannot be reached. Check the network, and that it is running.", true);
  };
  const response = await fetch(address, options).catch(unreachable);
  if (response.ok) {
    const isJson = response.headers.get("content-type").includes("json");
    return (isJson ? response.json() : response.blob()).catch(unreachable);
  }
  const { detail } = await response.json().catch(() => ({}));
  throw failure(
    detail ?? `The server failed (${response.status}). Its terminal has the details.`,
    // A restarted server has a new token, which this page gets when its link is opened in any tab.
    response.status > 501 || response.status === 401,
  );
}

/** An image's error does not say why, so this asks again. Null if all is well now. */
export const failureOf = (address) =>
  call(address).then(
    () => null,
    (error) => error,
  );

export const get = (path, query, signal) => call(url(path, query), { signal });

/** `fields` are pairs, as a name may repeat. Boxes are written as X,Y,W,H. */
export function post(path, fields, signal, query) {
  const body = new FormData();
  for (const [name, value] of fields) body.append(name, value?.width ? boxText(value) : value);
  return call(query ? url(path, query) : `api/${path}`, { method: "POST", body, signal });
}

export const discard = (path, query) => call(url(path, query), { method: "DELETE" });

/** Hands an answer to the browser as a download. */
export function save(blob, download) {
  const href = URL.createObjectURL(blob);
  Object.assign(document.createElement("a"), { href, download }).click();
  setTimeout(() => URL.revokeObjectURL(href), DOWNLOAD_MS);
}

/** A source of signals, each of which aborts the one before: a late answer must not win. */
export function latestOnly() {
  let controller;
  return () => {
    controller?.abort();
    controller = new AbortController();
    return controller.signal;
  };
}
