// The server draws the page. This fetches it again, swaps in the part that changes, and shows its age.
const PAUSE_MS = 2000;
const PATIENCE_MS = 5000;
const STALE_SECONDS = 6;

let drawnAt = Date.now();
let isHeld = false;

async function refresh() {
  try {
    const response = await fetch(location.pathname, { signal: AbortSignal.timeout(PATIENCE_MS) });
    const fresh = new DOMParser().parseFromString(await response.text(), "text/html");
    // The page holds still while its reader is copying from it, unless the pool is in trouble.
    isHeld = response.ok && !getSelection().isCollapsed;
    if (!isHeld) {
      document.querySelector("main").replaceChildren(...fresh.querySelector("main").children);
      drawnAt = Date.now();
    }
  } catch {
    isHeld = false;
  }
  setTimeout(refresh, PAUSE_MS);
}

function showAge() {
  const seconds = Math.round((Date.now() - drawnAt) / 1000);
  const isStale = seconds > STALE_SECONDS;
  const cause = isHeld ? "it holds still while text is selected" : "the dashboard does not answer";
  document.getElementById("age").textContent =
    `Updated ${seconds} s ago` + (isStale ? `. This page is out of date: ${cause}.` : "");
  document.body.classList.toggle("stale", isStale);
}

setTimeout(refresh, PAUSE_MS);
setInterval(showAge, 500);
