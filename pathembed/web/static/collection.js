// What the page knows of the collection. It keeps asking, so it notices changes and outages.
// Every write raises the revision, which is the one sign by which all views know their data is old.

import { collection, get } from "./api.js";

const POLL_MS = 2000;
const PATIENCE_MS = 15_000;

export { collection };
const [changes, outageListeners, waiting] = [new EventTarget(), [], []];

export const onCollectionChange = (listener, options) => changes.addEventListener("change", listener, options);

/**
 * Runs `draw` now and after each change, until `signal` is aborted. A run that is under way is
 * left to finish first: while slides keep coming, none ever would. The result gives the last run.
 */
export function follow(draw, signal) {
  let [last, isQueued] = [Promise.resolve(), false];
  const run = () => {
    isQueued = false;
    return signal.aborted || draw();
  };
  const queue = () => {
    if (!isQueued) last = last.then(run, run);
    isQueued = true;
  };
  onCollectionChange(queue, { signal });
  queue();
  return () => last;
}

/** `listener` gets the error while the server is away, and null while it answers. */
export const onOutage = (listener) => outageListeners.push(listener);

/** Resolves when the server next answers. */
export const serverAnswers = () => new Promise((resolve) => waiting.push(resolve));

/** The result of `attempt`, which is repeated while it fails for a passing cause. */
export async function patiently(attempt, onWait, signal) {
  for (;;) {
    try {
      return await attempt();
    } catch (error) {
      if (!error.passing || signal?.aborted) throw error;
      onWait(error);
      await serverAnswers();
    }
  }
}

export async function refreshCollection() {
  let outage = null;
  try {
    const { version, setup } = await get("health", {}, AbortSignal.timeout(PATIENCE_MS));
    collection.setup ??= setup;
    if (setup !== collection.setup) location.reload();
    if (version !== collection.revision) {
      Object.assign(collection, await get("collection"), { revision: version });
      changes.dispatchEvent(new Event("change"));
    }
  } catch (error) {
    outage = error;
  }
  for (const listener of outageListeners) listener(outage);
  return !outage;
}

export async function watchCollection() {
  if ((!document.hidden || !collection.revision) && (await refreshCollection())) {
    for (const resolve of waiting.splice(0)) resolve();
  }
  setTimeout(watchCollection, POLL_MS);
}
