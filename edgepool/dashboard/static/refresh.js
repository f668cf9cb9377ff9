// The server draws the page. This fetches it again, and swaps in the part that changes.
const PAUSE_MS = 2000;

async function refresh() {
  const stale = document.getElementById("stale");
  try {
    const response = await fetch(location.pathname);
    const fresh = new DOMParser().parseFromString(await response.text(), "text/html");
    // Leave the page alone while its reader is copying from it.
    if (getSelection().isCollapsed) {
      document.querySelector("main").replaceChildren(...fresh.querySelector("main").children);
    }
    stale.hidden = true;
  } catch {
    stale.hidden = false;
  }
  setTimeout(refresh, PAUSE_MS);
}

setTimeout(refresh, PAUSE_MS);
