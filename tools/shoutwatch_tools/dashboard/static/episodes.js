// Acknowledgements, verdicts and notes. Nothing looks done until the server has stored it.

import { addActionHandler } from "./buttons.js";
import { postForm, showFailure, showToast } from "./requests.js";

const RETRY_INTERVAL_MS = 3000;
const notesInFlight = new WeakSet();

// The keys of the episodes that the user has edited, which History keeps in its list.
export const editedEpisodes = new Set();

function getEpisodeKey(control) {
  return control.closest("[data-episode]")?.dataset.episode;
}

addActionHandler("acknowledge", async (button) => {
  const episode = getEpisodeKey(button);
  const through = button.dataset.lastAlert;
  const response = await postForm("/acknowledge", episode ? { through, episode } : { through });
  if (!response.ok) showFailure(response);
});

addActionHandler("mark", async (button) => {
  const episode = getEpisodeKey(button);
  const verdict = button.getAttribute("aria-pressed") === "true" ? "unmarked" : button.dataset.verdict;
  editedEpisodes.add(episode);
  const response = await postForm("/mark", { episode, verdict });
  if (!response.ok) return showFailure(response);
  for (const sibling of button.parentElement.children) {
    sibling.setAttribute("aria-pressed", sibling.dataset.verdict === verdict);
  }
});

// A note has `data-draft` while its text differs from the stored one, its `defaultValue`.
function showNoteState(textarea, failure = "") {
  const note = textarea.parentElement;
  const isDraft = textarea.value !== textarea.defaultValue;
  note.dataset.text = textarea.value;
  note.toggleAttribute("data-draft", isDraft);
  note.classList.toggle("failed", isDraft && failure !== "");
  note.querySelector(".note-status").textContent = isDraft && failure ? `Not saved. ${failure}` : "";
}

async function saveNote(textarea) {
  const note = textarea.value;
  if (note === textarea.defaultValue || notesInFlight.has(textarea)) return;
  const episode = getEpisodeKey(textarea);
  editedEpisodes.add(episode);
  notesInFlight.add(textarea);
  const response = await postForm("/note", { episode, note, previous_note: textarea.defaultValue });
  notesInFlight.delete(textarea);
  if (!response.ok) return showNoteState(textarea, response.text);
  const saved = JSON.parse(response.text);
  const wasEditedMeanwhile = textarea.value !== note;
  textarea.defaultValue = wasEditedMeanwhile ? note : saved.note;
  if (!wasEditedMeanwhile) textarea.value = saved.note;
  showNoteState(textarea);
  showToast(saved.is_merged ? "Someone else also wrote a note. Both are saved." : "Note saved");
  if (wasEditedMeanwhile && textarea !== document.activeElement) saveNote(textarea);
}

function saveNotes(selector) {
  for (const textarea of document.querySelectorAll(`${selector} textarea`)) saveNote(textarea);
}

function addNoteListener(type, handler) {
  addEventListener(type, (event) => event.target.matches?.(".note textarea") && handler(event));
}

addNoteListener("input", ({ target }) => showNoteState(target));
addNoteListener("focusout", ({ target }) => saveNote(target));
addNoteListener("keydown", (event) => {
  if (event.key !== "Enter" || event.isComposing) return;
  event.preventDefault();
  saveNote(event.target);
});
setInterval(() => saveNotes(".note.failed"), RETRY_INTERVAL_MS);
document.addEventListener("visibilitychange", () => document.hidden && saveNotes(".note"));
addEventListener("pagehide", () => saveNotes(".note"));
addEventListener("beforeunload", (event) => {
  if (document.querySelector(".note.failed, .lost .note[data-draft]")) event.preventDefault();
});
