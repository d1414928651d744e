// Keeps an open page up to date. Everything else in the console works without this script.
//
// The server sends a digest of the page's data as a server-sent event. When that digest differs
// from the digest of the page on screen, the script fetches the page again and merges the new
// markup into the document.
"use strict";

const RECONNECT_DELAY_MS = 3000;
const PRICE_READING_TIME_MS = 1000;
const liveStatus = document.getElementById("live");
const pageUrl = location.pathname + location.search;
let stream = null;
let latestDigest = document.body.dataset.digest;
let fetching = false;

// An update keeps what the user has typed. It also keeps each form's idempotency key, because with
// a new key a double click could act twice.
const isPreserved = (node) => node.matches("textarea, input:not([type=hidden]), [name=key]");

// Removes a node. If the node holds text that the user has typed, only its buttons are removed.
function removeUnlessTyped(node) {
  const areas = node.querySelectorAll?.("textarea") ?? [];
  if (![...areas].some((area) => area.value)) return node.remove();
  node.classList.add("expired-form");
  for (const button of node.querySelectorAll("button")) button.remove();
}

// Changes `current` in place until it matches `updated`, so that focus and selection survive.
function morph(current, updated) {
  if (current.nodeType !== Node.ELEMENT_NODE) {
    if (current.data !== updated.data) current.data = updated.data;
    return;
  }
  if (isPreserved(current)) return;
  if (current.matches("[name=shown_price]")) {
    // A user who was already about to click must not agree to a price that has only just appeared.
    setTimeout(() => (current.value = updated.value), PRICE_READING_TIME_MS);
    return;
  }
  for (const name of new Set([...current.getAttributeNames(), ...updated.getAttributeNames()])) {
    const value = updated.getAttribute(name);
    if (name === "open" || value === current.getAttribute(name)) continue;
    if (value === null) current.removeAttribute(name);
    else current.setAttribute(name, value);
  }
  const wantedIds = new Set([...updated.children].map((child) => child.id));
  for (const child of [...current.children]) {
    if (child.id && !wantedIds.has(child.id)) removeUnlessTyped(child);
  }
  const unmatched = [...current.childNodes];
  for (const next of [...updated.childNodes]) {
    const matches = (node) => node.nodeName === next.nodeName && node.id === next.id;
    const index = (next.id ? unmatched : unmatched.slice(0, 1)).findIndex(matches);
    if (index < 0) {
      current.insertBefore(next, unmatched[0] ?? null);
    } else {
      unmatched.splice(0, index).forEach(removeUnlessTyped);
      morph(unmatched.shift(), next);
    }
  }
  unmatched.forEach(removeUnlessTyped);
}

async function refresh() {
  if (fetching || latestDigest === document.body.dataset.digest) return;
  fetching = true;
  const digestBeforeFetch = latestDigest;
  try {
    const reply = await fetch(pageUrl);
    if (!reply.ok) throw new Error(reply.statusText);
    const page = new DOMParser().parseFromString(await reply.text(), "text/html");
    for (const id of ["top", "page"]) morph(document.getElementById(id), page.getElementById(id));
    document.title = page.title;
    document.body.dataset.digest = page.body.dataset.digest;
    const notice = document.getElementById("update-notice");
    notice.textContent = `Updated at ${new Date().toLocaleTimeString()}`;
  } catch {
    reconnectLater();
  } finally {
    fetching = false;
  }
  if (latestDigest !== digestBeforeFetch) refresh();
}

function reconnectLater() {
  stream?.close();
  liveStatus.textContent = "Not live: reconnecting";
  liveStatus.className = "disconnected";
  setTimeout(connect, RECONNECT_DELAY_MS);
}

// A browser opens at most six connections to one host, so a hidden tab closes its stream.
function connect() {
  stream?.close();
  if (document.hidden) return;
  stream = new EventSource(pageUrl);
  stream.onerror = reconnectLater;
  stream.onmessage = (event) => {
    liveStatus.textContent = "Live";
    liveStatus.className = "connected";
    latestDigest = event.data;
    refresh();
  };
}

document.addEventListener("visibilitychange", connect);
document.addEventListener("change", ({ target }) => {
  if (target.type !== "file") return;
  const limit = Number(target.dataset.limit);
  const tooLarge = target.files[0]?.size > limit;
  target.setCustomValidity(tooLarge ? `An artifact may have at most ${limit / 1024} KiB.` : "");
});
connect();
