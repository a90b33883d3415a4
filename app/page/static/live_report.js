// What the Live tab says of a running session: what was said, whether the face speaks, and how well the video keeps up.

import { FPS, byId, element, setText } from "./dom.js";

const RATE_SPAN = 10; // seconds over which the frame rate is taken
const REAL_TIME = 0.92 * FPS; // frames a second, less the jitter of measuring

const now = () => performance.now() / 1000;

export class LiveReport {
  #utterances = []; // {line, sentAt, start, end, interrupted, seconds}
  #spoken = 0; // the seconds of speech that have been in a window
  #arrivals = [{ at: now(), frames: 0 }];

  constructor(player, windowSeconds) {
    Object.assign(this, { player, windowSeconds, patience: Math.max(3, 3 * windowSeconds) });
    byId("live-said").replaceChildren();
  }

  // With no text, it is the microphone's.
  addUtterance(text) {
    const line = element("li", text ?? "Your voice", text ? "" : "voice");
    line.append(element("span", "", "note"));
    for (const each of this.#utterances) each.isMerged ||= each.end === undefined; // its own end will not be known
    const isTimed = this.#utterances.every(({ end }) => end <= this.player.shown + 1); // it waits behind no other
    this.#utterances.push({ line, sentAt: isTimed ? now() : null });
    byId("live-said").append(line);
    byId("live-said").scrollTop = byId("live-said").scrollHeight;
  }

  // A window does not say whose speech it has, so those that wait start together, and end at the next silent window.
  addWindow({ index, speech_seconds: spoken }) {
    const frame = Math.round(index * this.windowSeconds * FPS);
    for (const each of this.#utterances.filter(({ end }) => end === undefined)) {
      if (spoken > this.#spoken) Object.assign(each, { start: each.start ?? frame, seconds: spoken - this.#spoken });
      else if (each.seconds || each.interrupted) Object.assign(each, { end: frame, seconds: each.seconds ?? 0 });
    }
    this.#spoken = spoken;
  }

  interrupt() {
    for (const each of this.#utterances) if (each.end === undefined) each.interrupted = true;
  }

  // Call it several times a second.
  update() {
    const { received, shown } = this.player;
    if (received !== this.#arrivals.at(-1).frames) this.#arrivals.push({ at: now(), frames: received });
    const silence = now() - this.#arrivals.at(-1).at;
    const stalled = silence > this.patience;
    const speaking = this.#showUtterances(shown);
    const activity = stalled ? "stalled" : speaking ? "speaking" : "idle";
    byId("live").dataset.activity = activity;
    setText(byId("live-state"), { stalled: "No video is arriving", speaking: "Speaking", idle: "Live" }[activity]);

    const rate = stalled ? null : this.#frameRate();
    setText(byId("live-rate"), rate ? `${rate.toFixed(1)} fps` : "–");
    const slow = `This server, or the network, cannot keep real time (${FPS} fps), so the video pauses and falls behind.`;
    const lost = `The server has sent nothing for ${Math.floor(silence)} s.`;
    setText(byId("live-slow"), stalled ? lost : rate && rate < REAL_TIME ? slow : "");
  }

  // The session is over, so nothing more will be said.
  finish() {
    for (const each of this.#utterances) {
      if (each.end === undefined) Object.assign(each, { end: 0, interrupted: true, seconds: Number(each.start >= 0) });
    }
    this.#showUtterances(Infinity);
    delete byId("live").dataset.activity;
    setText(byId("live-slow"), "");
    setText(byId("live-rate"), "–");
  }

  // Returns whether the frame that is shown has speech.
  #showUtterances(shown) {
    let speaking = false;
    for (const each of this.#utterances) {
      const state = shown + 1 >= each.end ? "over" : shown >= each.start ? "speaking" : "waiting";
      if (state !== "waiting" && each.sentAt && each.seconds !== 0 && shown < Infinity) {
        setText(byId("live-delay"), `${(now() - each.sentAt).toFixed(1)} s`);
        each.sentAt = null;
      }
      const outcome = !each.seconds ? "not said" : each.interrupted ? "cut off" : "said";
      setText(each.line.lastChild, (each.line.dataset.state = each.isMerged ? "sent" : state === "over" ? outcome : state));
      speaking ||= state === "speaking";
    }
    return speaking;
  }

  #frameRate() {
    while (this.#arrivals.length > 2 && this.#arrivals[1].at < now() - RATE_SPAN) this.#arrivals.shift();
    const [first, last] = [this.#arrivals.find(({ frames }) => frames), this.#arrivals.at(-1)];
    return last.at - first?.at > 2 ? (last.frames - first.frames) / (last.at - first.at) : null;
  }
}
