// The Review page: one key labels a clip and plays the next.

import { addActionHandler, lockChangedButtons } from "./buttons.js";
import { postForm, showFailure, showToast } from "./requests.js";

const review = document.getElementById("review");
const getElement = (id) => document.getElementById(id);
const getAudio = () => review.querySelector("audio");
const undoStack = []; // the form fields that revert each of this page's changes
let isSubmitting = false;

function playFrom(fraction) {
  const audio = getAudio();
  audio.currentTime = fraction * audio.duration || 0;
  audio.play().catch(() => {}); // browsers refuse until the user has tapped or typed
}

function initializeClip() {
  if (getElement("undo")) getElement("undo").disabled = !undoStack.length;
  const audio = getAudio();
  if (!audio) return;
  audio.onerror = () => (getElement("unplayable").hidden = false);
  if (audio.error) audio.onerror();
  audio.onplay = audio.onpause = audio.onseeked = function updatePlayer() {
    if (!audio.isConnected) return;
    const fraction = audio.currentTime / audio.duration || 0;
    getElement("playhead").style.left = `${100 * fraction}%`;
    getElement("position").value = fraction;
    getElement("pause").textContent = audio.paused ? "Play" : "Pause";
    if (!audio.paused) requestAnimationFrame(updatePlayer);
  };
  getElement("pause").onclick = () => (audio.paused ? audio.play().catch(() => {}) : audio.pause());
  getElement("position").oninput = ({ target }) => playFrom(target.value);
  review.querySelector(".spectrogram img").onclick = ({ offsetX, target }) => playFrom(offsetX / target.width);
  playFrom(0);
}

function showClip(html) {
  const focusedId = document.activeElement.id;
  getAudio()?.pause();
  lockChangedButtons(() => (review.innerHTML = html));
  history.replaceState(null, "", "/review");
  initializeClip();
  getElement(focusedId)?.focus({ preventScroll: true });
}

// Posts `fields` and shows the clip in the response. Calls `onSaved` if the server accepted them.
async function submitForm(fields, onSaved) {
  if (isSubmitting) return;
  isSubmitting = true;
  let response = await postForm("/review", fields);
  if (response.ok) onSaved?.();
  else showFailure(response);
  if (response.status === 409) {
    if (fields === undoStack.at(-1)) undoStack.pop();
    response = await postForm("/review", { clip: fields.clip }); // with the other user's label
  }
  isSubmitting = false;
  if (response.ok) showClip(response.text);
}

addActionHandler("label", (button) => {
  const { name, index, label: previousLabel } = getElement("clip").dataset;
  const { label } = button.dataset;
  const audio = getAudio();
  if (!audio.played.length && !(audio.error && label === "discarded")) {
    showToast("Listen to the clip before you label it.");
    return playFrom(0);
  }
  submitForm({ clip: name, label, previous_label: previousLabel, skip: index }, () => {
    undoStack.push({ clip: name, label: previousLabel, previous_label: label, undo: 1 });
    showToast(label === "discarded" ? "Discarded" : `Labelled ${label}`);
  });
});

review.addEventListener("click", ({ target }) => {
  const id = target.closest("button")?.id;
  if (id === "play") playFrom(0);
  if (id === "skip") submitForm({ skip: Number(getElement("clip").dataset.index) + 1 });
  if (id === "undo") {
    submitForm(undoStack.at(-1), () => {
      undoStack.pop();
      showToast("Undone");
    });
  }
});

addEventListener("keydown", (event) => {
  if (event.repeat || event.ctrlKey || event.metaKey || event.altKey) return;
  const key = CSS.escape(event.key.toLowerCase());
  review.querySelector(`[aria-keyshortcuts="${key}"]`)?.click();
});

initializeClip();
