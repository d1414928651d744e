// Keeps an open page up to date. The console also works without its scripts, but then keeps no drafts.
//
// The server sends a digest of the page's data as a server-sent event. When that digest differs
// from the digest of the page on screen, the script fetches the page again and merges the new
// markup into the document.

import { showSignedOut } from "./forms.js";
import { mergePage, parsePage } from "./morph.js";

const RECONNECT_DELAY_MS = 2000;
const liveStatus = document.getElementById("live");
const pageUrl = new URL(location.href);
pageUrl.searchParams.delete("done");
pageUrl.hash = "";
let stream = null;
let latestDigest = document.body.dataset.digest;
let fetching = false;

const isSignedOut = () => document.body.matches(".signed-out");

async function fetchPage() {
  const page = parsePage(await (await fetch(pageUrl)).text());
  if (isSignedOut()) return;
  if (page.body.matches(".signed-out")) return showSignedOut(page);
  if (!page.getElementById("page")) throw new Error("The page was refused.");
  mergePage(page);
}

async function refresh() {
  if (fetching || latestDigest === document.body.dataset.digest) return;
  fetching = true;
  const digestBeforeFetch = latestDigest;
  try {
    await fetchPage();
  } catch {
    reconnectLater();
  } finally {
    fetching = false;
  }
  if (latestDigest !== digestBeforeFetch) refresh();
}

// A stream does not say why it ended, so the page is fetched to learn whether the sign-in has ended.
async function reconnectLater() {
  stream?.close();
  if (!document.querySelector("#signout[aria-busy]")) {
    liveStatus.textContent = "Not live: reconnecting";
    liveStatus.className = "disconnected";
    await fetchPage().catch(() => {});
  }
  setTimeout(connect, RECONNECT_DELAY_MS);
}

// A browser opens at most six connections to one host, so a hidden tab closes its stream.
function connect() {
  stream?.close();
  if (document.hidden || isSignedOut()) return;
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
connect();
