// Keeps a page current. Everything else works without this script.
"use strict";

const RETRY_MS = 3000;
const READING_MS = 1000;
const status = document.getElementById("live");
const address = location.pathname + location.search;
let stream = null;
let latest = document.body.dataset.stamp;
let fetching = false;

// What the user has typed stays. So does a form's key, or a double click could act twice.
const isTheUsers = (node) => node.matches("textarea, input:not([type=hidden]), [name=key]");

function drop(node) {
  const areas = node.querySelectorAll?.("textarea") ?? [];
  if (![...areas].some((area) => area.value)) return node.remove();
  node.classList.add("gone");
  for (const button of node.querySelectorAll("button")) button.remove();
}

// Change `old` in place until it is like `fresh`, so that focus and selection survive.
function morph(old, fresh) {
  if (old.nodeType !== Node.ELEMENT_NODE) {
    if (old.data !== fresh.data) old.data = fresh.data;
    return;
  }
  if (isTheUsers(old)) return;
  if (old.matches("[name=shown]")) {
    // A click that was already on its way must not agree to a price that has only just appeared.
    setTimeout(() => (old.value = fresh.value), READING_MS);
    return;
  }
  for (const name of new Set([...old.getAttributeNames(), ...fresh.getAttributeNames()])) {
    const value = fresh.getAttribute(name);
    if (name === "open" || value === old.getAttribute(name)) continue;
    if (value === null) old.removeAttribute(name);
    else old.setAttribute(name, value);
  }
  const wanted = new Set([...fresh.children].map((child) => child.id));
  for (const child of [...old.children]) if (child.id && !wanted.has(child.id)) drop(child);
  const rest = [...old.childNodes];
  for (const next of [...fresh.childNodes]) {
    const alike = (node) => node.nodeName === next.nodeName && node.id === next.id;
    const at = (next.id ? rest : rest.slice(0, 1)).findIndex(alike);
    if (at < 0) {
      old.insertBefore(next, rest[0] ?? null);
    } else {
      rest.splice(0, at).forEach(drop);
      morph(rest.shift(), next);
    }
  }
  rest.forEach(drop);
}

async function refresh() {
  if (fetching || latest === document.body.dataset.stamp) return;
  fetching = true;
  const asked = latest;
  try {
    const reply = await fetch(address);
    if (!reply.ok) throw new Error(reply.statusText);
    const page = new DOMParser().parseFromString(await reply.text(), "text/html");
    for (const id of ["top", "page"]) morph(document.getElementById(id), page.getElementById(id));
    document.title = page.title;
    document.body.dataset.stamp = page.body.dataset.stamp;
    document.getElementById("news").textContent = `Updated at ${new Date().toLocaleTimeString()}`;
  } catch {
    lost();
  } finally {
    fetching = false;
  }
  if (latest !== asked) refresh();
}

function lost() {
  stream?.close();
  status.textContent = "Not live: reconnecting";
  status.className = "lost";
  setTimeout(listen, RETRY_MS);
}

// A browser has only six connections for one host, so a tab in the background gives its own up.
function listen() {
  stream?.close();
  if (document.hidden) return;
  stream = new EventSource(address);
  stream.onerror = lost;
  stream.onmessage = (event) => {
    status.textContent = "Live";
    status.className = "on";
    latest = event.data;
    refresh();
  };
}

document.addEventListener("visibilitychange", listen);
document.addEventListener("change", ({ target }) => {
  if (target.type !== "file") return;
  const limit = Number(target.dataset.limit);
  const over = target.files[0]?.size > limit;
  target.setCustomValidity(over ? `An artifact may have ${limit / 1024} KiB.` : "");
});
listen();
