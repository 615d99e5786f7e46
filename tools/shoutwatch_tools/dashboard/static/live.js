// Keeps a page up to date, and shows a banner when it cannot.

import { lockChangedButtons } from "./buttons.js";
import { editedEpisodes } from "./episodes.js";
import { updateIndicators } from "./indicators.js";
import { patchChildren } from "./patch.js";

const CONNECTION_TIMEOUT_MS = 2000;
const MIN_REFRESH_INTERVAL_MS = 1000;
const REFRESH_TIMEOUT_MS = 30000;
const lostBanner = document.getElementById("lost");
const refreshableMain = document.querySelector("main.refreshable");
let lastContactMs = Date.now();
let isMainStale = false;
let nextRefreshMs = 0;

function parseHtml(html) {
  return Object.assign(document.createElement("template"), { innerHTML: html }).content;
}

function setConnectionLost(isLost) {
  if (lostBanner.hidden !== isLost) return;
  lockChangedButtons(() => {
    lostBanner.hidden = !isLost;
    document.body.classList.toggle("lost", isLost);
  });
}

function showConnectionLost(status) {
  const [heading, detail] = lostBanner.lastElementChild.children;
  if (status === 401 && !detail.querySelector("a")) {
    heading.textContent = "You are logged out";
    detail.innerHTML = 'No alert can reach this page. <a href="/login">Log in again.</a>';
  } else if (lostBanner.hidden) {
    const time = new Date(lastContactMs).toLocaleTimeString([], { hourCycle: "h23" });
    heading.textContent = "No connection to the dashboard";
    detail.textContent = `No alert can reach this page. The last contact was at ${time}. Still trying.`;
  }
  setConnectionLost(true);
}

// Fetches this page again and patches its main element. The next poll retries after a failure.
async function refreshMain() {
  const startMs = performance.now();
  if (!isMainStale || document.hidden || startMs < nextRefreshMs) return;
  isMainStale = false;
  nextRefreshMs = Infinity;
  const url = new URL(location);
  for (const key of [...editedEpisodes].slice(-50)) url.searchParams.append("keep", key);
  try {
    const response = await fetch(url, { signal: AbortSignal.timeout(REFRESH_TIMEOUT_MS) });
    if (!response.ok) throw new Error(`status ${response.status}`);
    const main = parseHtml(await response.text()).querySelector("main");
    lockChangedButtons(() => patchChildren(refreshableMain, main));
  } catch {
    isMainStale = true;
  }
  // A slow page refreshes less often, so that it cannot saturate the server.
  const endMs = performance.now();
  nextRefreshMs = endMs + Math.max(MIN_REFRESH_INTERVAL_MS, 3 * (endMs - startMs));
}

function applyFragments({ revision, ...fragments }) {
  lastContactMs = Date.now();
  setConnectionLost(false);
  for (const [name, { html }] of Object.entries(fragments)) {
    lockChangedButtons(() => patchChildren(document.getElementById(name), parseHtml(html)));
  }
  if (revision) isMainStale = true;
  refreshMain();
}

const worker = new Worker("/static/poll.js");
worker.onmessage = ({ data: { fragments, status } }) => {
  if (fragments) applyFragments(fragments);
  else if (Date.now() - lastContactMs > CONNECTION_TIMEOUT_MS || status === 401) showConnectionLost(status);
  updateIndicators();
};
const digests = refreshableMain ? { revision: "" } : {};
for (const element of document.querySelectorAll("[data-digest]")) digests[element.id] = element.dataset.digest;
worker.postMessage(digests);
document.getElementById("not-live").remove();

// This also covers a worker that never started, and a machine that has just resumed.
setInterval(() => {
  if (Date.now() - lastContactMs > 3 * CONNECTION_TIMEOUT_MS) {
    showConnectionLost();
    updateIndicators();
  }
}, 1000);

addEventListener("keydown", (event) => {
  const isTyping = event.target.matches("input:not([type=range]), select, textarea");
  if (isTyping || event.ctrlKey || event.metaKey || event.altKey) return;
  if (event.key.toLowerCase() === "a") document.querySelector(".alarm button")?.focus();
});

// Where the browser offers them, these keep the screen on and a hidden tab from being frozen.
const requestWakeLock = () => document.hidden || navigator.wakeLock?.request().catch(() => {});
document.addEventListener("visibilitychange", requestWakeLock);
requestWakeLock();
navigator.locks?.request("awake", { mode: "shared" }, () => new Promise(() => {}));
