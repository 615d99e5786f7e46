// The page's sounds. Browsers block audio until the user has tapped or typed on the page.

const TONE_SEQUENCES = {  // [frequency in Hz, start in s, duration in s]
  alarm: [[988, 0, 0.16], [784, 0.2, 0.16], [988, 0.4, 0.16], [784, 0.6, 0.16], [1319, 0.85, 0.35]],
  fault: [[523, 0, 0.25], [392, 0.3, 0.45]],
};
const context = new AudioContext();
const muted = document.getElementById("muted");

// Plays the sequence `name`. Returns false if the browser still blocks audio.
export function playSound(name) {
  if (context.state !== "running") return false;
  for (const [frequency, start, length] of TONE_SEQUENCES[name]) {
    const at = context.currentTime + start;
    const tone = new OscillatorNode(context, { type: "triangle", frequency });
    const volume = new GainNode(context, { gain: 0 });
    volume.gain.setTargetAtTime(0.7, at, 0.005);
    volume.gain.setTargetAtTime(0, at + length, 0.02);
    tone.connect(volume).connect(context.destination);
    tone.start(at);
    tone.stop(at + length + 0.15);
  }
  return true;
}

const updateMutedButton = () => (muted.hidden = context.state === "running");
context.onstatechange = updateMutedButton;
setTimeout(updateMutedButton, 500);
for (const event of ["click", "keydown"]) addEventListener(event, () => context.resume());
document.getElementById("sound").onclick = () => context.resume().then(() => playSound("alarm"));
