// Merges a newly fetched page into the page on screen, without disturbing what the user is doing.

export const parsePage = (html) => new DOMParser().parseFromString(html, "text/html");

const PRICE_READING_TIME_MS = 1000;

// An update keeps what the user has typed or chosen. It also keeps each form's idempotency key,
// because with a new key a double click could act twice.
const isPreserved = (node) => node.matches("textarea, select, input:not([type=hidden]), [name=key]");

const hasTypedInput = (node) =>
  [...(node.querySelectorAll?.("textarea, [type=file], .short") ?? [])].some(
    (field) => field.value && field.dataset.edited,
  );

// Removes a node. If the node holds something that the user has typed, only its buttons are removed.
function removeUnlessTyped(node) {
  if (!hasTypedInput(node)) return node.remove();
  node.classList.add("expired-form");
  for (const button of node.querySelectorAll("button")) button.remove();
}

// Changes `current` in place until it matches `updated`, so that focus and selection survive.
// An element that has an id is only ever matched with the element of the same id.
function morph(current, updated) {
  if (current.nodeType !== Node.ELEMENT_NODE) {
    if (current.data !== updated.data) current.data = updated.data;
    return;
  }
  if (isPreserved(current) && current.name === updated.name) return;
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

export function mergePage(page) {
  for (const id of ["top", "page"]) morph(document.getElementById(id), page.getElementById(id));
  document.title = page.title;
  document.body.dataset.digest = page.body.dataset.digest;
  document.dispatchEvent(new Event("merged"));
}
