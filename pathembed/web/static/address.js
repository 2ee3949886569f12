// The address is the page's state: it names every view, so Back, reload and bookmarks return to it.
// Views draw what it says. They change it with `go`, or keep their settings in it with `settingsOf`.

const SCROLL_MS = 200;

let route = () => {};
let scrolling;
/** The address that the page shows. The browser changes its own before it tells the page. */
let shown;

export function place(address = location.hash) {
  const [name, query] = address.slice(1).split("?");
  return { name: ["slides", "map", "view"].includes(name) ? name : "search", asked: new URLSearchParams(query) };
}

export function addressOf(name, pairs) {
  const query = String(new URLSearchParams(pairs));
  return query ? `#${name}?${query}` : `#${name}`;
}

/** What the address does not show stays with its entry in the history. */
export const remember = (values) => history.replaceState({ ...history.state, ...values }, "");

/**
 * The settings, such as the zoom, of the view `name` whose `subject` is a slide or the like.
 * Once its `signal` is aborted, or the address names another, nothing that it sets is kept.
 */
export function settingsOf(name, subject, signal) {
  const ours = () => {
    const now = place(shown);
    const isSubject = Object.entries(subject).every(([key, allowed]) => allowed.includes(now.asked.get(key)));
    return !signal.aborted && now.name === name && isSubject ? now.asked : null;
  };
  const set = (key, value) => {
    const asked = location.hash === shown && ours();
    if (!asked) return;
    asked.set(key, value);
    history.replaceState(history.state, "", addressOf(name, asked));
    shown = location.hash;
  };
  return { get: (key) => ours()?.get(key) ?? null, set };
}

export function go(address, { replace = false } = {}) {
  if (replace) {
    history.replaceState(history.state, "", address);
  } else if (address !== location.hash) {
    rememberScroll();
    history.pushState(null, "", address);
  }
  route();
}

function rememberScroll() {
  clearTimeout(scrolling);
  if (place().name !== "view" && history.state?.scroll !== scrollY) remember({ scroll: scrollY });
}

export function onMove(listener) {
  route = (event) => {
    clearTimeout(scrolling);
    shown = location.hash;
    listener(Boolean(event));
  };
  history.scrollRestoration = "manual";
  addEventListener("hashchange", route);
  addEventListener("click", rememberScroll, { capture: true });
  addEventListener("scroll", () => {
    clearTimeout(scrolling);
    // A page that is still loading is too short for the place that it will return to.
    if (!document.querySelector("section:not([hidden]) .skeleton")) {
      scrolling = setTimeout(rememberScroll, SCROLL_MS);
    }
  });
  route(true);
}
