// Sends forms without leaving the page. A refusal or a question then leaves every field and every
// chosen file in place, and the browser's history holds no POST that "Back" would have to repeat.

import { dropAllDrafts, dropDraft, fieldsOf, restoreDrafts, saveField } from "./drafts.js";
import { mergePage, parsePage } from "./morph.js";

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

// Replaces everything with the server's "Signed out" page, apart from unsent text.
export function showSignedOut(page) {
  const typed = [...document.querySelectorAll("textarea[data-edited], .short[data-edited]")];
  page.getElementById("typed").replaceChildren(
    ...typed
      .filter((field) => field.value)
      .map(({ value }) =>
        element("label", {}, "What you typed", element("textarea", { readOnly: true, value })),
      ),
  );
  document.title = page.title;
  document.body.replaceWith(page.body);
}

function showRefusal(form, refusal) {
  document.getElementById("messages").replaceChildren(refusal);
  for (const field of fieldsOf(form)) {
    field.ariaInvalid = field.name === refusal.dataset.field ? "true" : null;
  }
  history.replaceState(null, "", location.pathname + location.search);
  refusal.focus();
}

// Shows the server's question in a dialog, and resolves to the token that says yes, or to null.
function ask(question) {
  const dialog = element("dialog", {}, question);
  dialog.setAttribute("aria-labelledby", "question");
  question.querySelector("noscript").remove();
  question.querySelector("form").method = "dialog";
  question.querySelector("#go-back").replaceWith(element("button", { autofocus: true }, "Go back"));
  document.body.append(dialog);
  dialog.showModal();
  return new Promise((resolve) => {
    dialog.onclose = () => {
      dialog.remove();
      resolve(dialog.returnValue || null);
    };
  });
}

function follow(destination) {
  const url = new URL(destination, location.href);
  if (url.pathname !== location.pathname) return location.assign(url);
  // A URL that differs only in its fragment would not be loaded again.
  if (!url.searchParams.has("done")) url.searchParams.set("done", "");
  location.replace(url);
}

// Returns true if the browser is leaving the page.
async function send(form, body) {
  const request = { method: "POST", body, headers: { "Tallynode-Script": "1" } };
  const reply = await fetch(form.getAttribute("action"), request);
  if (reply.status === 204) {
    await (form.matches("#signout") ? dropAllDrafts() : dropDraft(form)).catch(console.warn);
    follow(reply.headers.get("Location"));
    return true;
  }
  const page = parsePage(await reply.text());
  if (page.getElementById("confirm")) {
    const token = await ask(page.getElementById("confirm"));
    if (!token) return false;
    body.set("confirmed", token);
    return send(form, body);
  }
  if (page.body.matches(".signed-out")) {
    showSignedOut(page);
    return false;
  }
  const refusal = page.querySelector(".refusal");
  for (const part of refusal.querySelectorAll(".without-script")) part.remove();
  // The server keeps the idempotency key only if the form may have taken effect.
  const key = page.getElementById(form.getAttribute("id"))?.elements.key;
  if (key) form.elements.key.value = key.value;
  if (page.getElementById("page")) mergePage(page);
  showRefusal(form, refusal);
  return false;
}

async function submit(event) {
  const form = event.target;
  if (form.getAttribute("method") !== "post") return;
  event.preventDefault();
  if (form.ariaBusy) return;
  form.ariaBusy = "true";
  let isLeaving = false;
  try {
    isLeaving = await send(form, new FormData(form, event.submitter));
  } catch {
    const text = "The node did not answer. Your form is still here, and it is safe to send it again.";
    const refusal = element("div", { className: "refusal", role: "alert", tabIndex: -1 }, text);
    showRefusal(form, refusal);
  }
  if (!isLeaving) form.ariaBusy = null;
}

function edited({ target }) {
  if (target.matches(".filters select")) target.form.requestSubmit();
  if (target.form?.getAttribute("method") !== "post") return;
  if (target.matches("[data-selects]")) {
    for (const box of fieldsOf(target.form).filter((f) => f.name === target.dataset.selects)) {
      box.checked = target.checked;
      saveField(box);
    }
    return;
  }
  if (target.type === "file") {
    const size = [...target.files].reduce((sum, file) => sum + file.size, 0);
    target.setCustomValidity(size > Number(target.dataset.limit) ? target.dataset.tooLarge : "");
  }
  if (target.name) saveField(target);
}

document.addEventListener("submit", submit);
document.addEventListener("input", edited);
document.addEventListener("merged", restoreDrafts);
// A page that the browser has kept in memory may hold a form that has been sent since.
window.addEventListener("pageshow", (event) => event.persisted && location.reload());
restoreDrafts();
