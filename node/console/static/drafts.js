// Keeps what the user has typed or chosen in each form until that form has been sent, so that the
// draft survives a reload, a visit to another page, and the sending of another form.
//
// Text is kept in sessionStorage, which belongs to one tab. Files do not fit there, so they are kept
// in IndexedDB under a random id, and the draft holds that id.

const FIELDS = "textarea:not([readonly]), select, input:not([type=hidden])";
const FILE_LIFETIME_MS = 12 * 3600 * 1000; // This is as long as a sign-in lasts.

export const fieldsOf = (form) => [...form.elements].filter((f) => f.name && f.matches(FIELDS));
const isChoice = (field) => field.type === "checkbox" || field.type === "radio";
const fieldKey = (field) => (isChoice(field) ? `${field.name}=${field.value}` : field.name);
const draftKey = (form) => `${document.body.dataset.draft} ${form.getAttribute("id")}`;
const draftOf = (form) => JSON.parse(sessionStorage.getItem(draftKey(form)) ?? "{}");

const finished = (request) =>
  new Promise((resolve, reject) => {
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });

let database = null;
async function withFiles(act) {
  if (!database) {
    const opening = indexedDB.open("drafts");
    opening.onupgradeneeded = () => opening.result.createObjectStore("files");
    database = finished(opening);
  }
  return finished(act((await database).transaction("files", "readwrite").objectStore("files")));
}

// A file's id begins with the time at which it was chosen, so old files are one range of keys.
function keepFiles(files) {
  const id = [Date.now(), Math.random()];
  withFiles((store) => {
    store.delete(IDBKeyRange.upperBound([Date.now() - FILE_LIFETIME_MS]));
    return store.put([...files], id);
  });
  return id;
}

function dropFiles(saved) {
  if (saved?.files) return withFiles((store) => store.delete(saved.files));
}

export function saveField(field) {
  const draft = draftOf(field.form);
  for (const changed of field.type === "radio" ? fieldsOf(field.form).filter(isChoice) : [field]) {
    const key = fieldKey(changed);
    dropFiles(draft[key]);
    if (changed.type === "file") draft[key] = { files: keepFiles(changed.files) };
    else draft[key] = isChoice(changed) ? changed.checked : changed.value;
    changed.dataset.edited = "true";
  }
  sessionStorage.setItem(draftKey(field.form), JSON.stringify(draft));
}

async function restoreField(field, saved) {
  field.dataset.edited = "true";
  if (field.type === "file") {
    const chosen = new DataTransfer();
    for (const file of (await withFiles((s) => s.get(saved.files))) ?? []) chosen.items.add(file);
    field.files = chosen.files;
  } else {
    field[isChoice(field) ? "checked" : "value"] = saved;
  }
  if (saved && field.closest("details")) field.closest("details").open = true;
}

export function restoreDrafts() {
  for (const form of document.querySelectorAll("#page form[method=post]")) {
    const draft = draftOf(form);
    for (const field of fieldsOf(form)) {
      const saved = draft[fieldKey(field)];
      if (saved !== undefined && !field.dataset.edited) restoreField(field, saved);
    }
  }
}

export async function dropDraft(form) {
  const saved = Object.values(draftOf(form));
  sessionStorage.removeItem(draftKey(form));
  await Promise.all(saved.map(dropFiles));
}

export async function dropAllDrafts() {
  sessionStorage.clear();
  await withFiles((store) => store.clear());
}
