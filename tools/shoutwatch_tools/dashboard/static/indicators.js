// Derives the tab's title and the sounds from what the page shows.

import { playSound } from "./sound.js";

const REPEAT_INTERVAL_MS = { alarm: 4000, fault: 20000 };
const SOUND_DURATION_MS = 1300; // no sound starts sooner after another
const pageTitle = document.title;
const lastPlayedMs = { alarm: -Infinity, fault: -Infinity };
const dueSounds = new Set(); // each stays due until it was really played
let lastAlertKey = 0;
let knownFaults = new Set(getRoomFaults());

function getRoomFaults() {
  return document.getElementById("state").dataset.faults.split(" ").filter(Boolean);
}

function updateTitle(isDisconnected) {
  const { pendingCount } = document.getElementById("state").dataset;
  const alarm = document.querySelector(".alarm b");
  const fault = document.querySelector(".fault");
  const otherFaultCount = getRoomFaults().length - 1;
  const segments = [
    isDisconnected && "NOT CONNECTED",
    alarm && `(${pendingCount}) ${alarm.textContent}`,
    !isDisconnected && fault && fault.textContent + (otherFaultCount ? ` +${otherFaultCount}` : ""),
    pageTitle,
  ];
  document.title = segments.filter(Boolean).join(" · ");
}

function updateSounds(isDisconnected) {
  const nowMs = performance.now();
  const isRepeatDue = (name) => nowMs - lastPlayedMs[name] > REPEAT_INTERVAL_MS[name];
  const alertKey = Number(document.getElementById("state").dataset.lastAlert);
  const faults = [...getRoomFaults(), ...(isDisconnected ? ["disconnected"] : [])];
  if (!alertKey) dueSounds.delete("alarm");
  else if (alertKey > lastAlertKey || isRepeatDue("alarm")) dueSounds.add("alarm");
  const hasNewFault = faults.some((fault) => !knownFaults.has(fault));
  if (!faults.length) dueSounds.delete("fault");
  else if (hasNewFault || (isDisconnected && isRepeatDue("fault"))) dueSounds.add("fault");
  lastAlertKey = Math.max(lastAlertKey, alertKey);
  knownFaults = new Set(faults);

  // When both are due they alternate, so that a stream of alerts cannot starve the fault tone.
  const [name] = [...dueSounds].sort((a, b) => lastPlayedMs[a] - lastPlayedMs[b] || a.localeCompare(b));
  const isQuiet = nowMs - Math.max(...Object.values(lastPlayedMs)) > SOUND_DURATION_MS;
  if (name && isQuiet && playSound(name)) {
    lastPlayedMs[name] = nowMs;
    dueSounds.delete(name);
  }
}

export function updateIndicators() {
  const isDisconnected = Boolean(document.querySelector("#lost:not([hidden]), #problem"));
  updateTitle(isDisconnected);
  updateSounds(isDisconnected);
}
