// Polls the server for changed fragments. It runs in a worker because browsers throttle the timers
// of a hidden page to once a minute.

const POLL_INTERVAL_MS = 350;
const REQUEST_TIMEOUT_MS = 4000;

onmessage = async ({ data: digests }) => {
  for (;;) {
    try {
      const response = await fetch(`/live?${new URLSearchParams(digests)}`, {
        signal: AbortSignal.timeout(REQUEST_TIMEOUT_MS),
      });
      const fragments = response.ok ? await response.json() : null;
      for (const name in fragments) digests[name] = fragments[name].digest;
      postMessage({ fragments, status: response.status });
    } catch {
      postMessage({ fragments: null });
    }
    await new Promise((resolve) => setTimeout(resolve, POLL_INTERVAL_MS));
  }
};
