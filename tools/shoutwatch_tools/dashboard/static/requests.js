// POST requests, and the toast that reports their outcome.

const REQUEST_TIMEOUT_MS = 10000;
const toast = document.getElementById("toast");
let toastTimer;

export function showToast(text, isError = false) {
  toast.textContent = text;
  toast.classList.toggle("failed", isError);
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => (toast.textContent = ""), isError ? 10000 : 3000);
}

// Resolves to {ok, status, text}. `text` is the reason on failure; `status` is 0 with no response.
export async function postForm(path, fields) {
  try {
    const response = await fetch(path, {
      method: "POST",
      body: new URLSearchParams(fields),
      headers: { "X-Requested-With": "shoutwatch" },
      signal: AbortSignal.timeout(REQUEST_TIMEOUT_MS),
      keepalive: true,
    });
    const isFromProxy = response.status === 502 || response.status === 504;
    if (!isFromProxy) return { ok: response.ok, status: response.status, text: await response.text() };
  } catch {
    // A network error or a timeout: handled below.
  }
  return { ok: false, status: 0, text: "The dashboard does not answer." };
}

export function showFailure(response) {
  showToast(`Not saved. ${response.text}`, true);
}
