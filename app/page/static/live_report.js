// What the Live tab says of a running session: what was said, whether the face speaks, and how well the video keeps up.

import { FPS, byId, element, setText } from "./dom.js";
import { isServerAnswering } from "./status.js";

const RATE_SPAN = 10; // seconds over which the frame rate is taken
const REAL_TIME = 0.92 * FPS; // frames a second, less the jitter of measuring

const now = () => performance.now() / 1000;

export class LiveReport {
  #utterances = []; // numbered as the server numbers them: {line, sentAt, start, end, seconds, outcome}
  #arrivals = [{ at: now(), frames: 0 }];

  constructor(player, windowSeconds) {
    Object.assign(this, { player, windowSeconds });
    byId("live-said").replaceChildren();
  }

  // With no text, it is the microphone's.
  addUtterance(text) {
    const line = element("li", text ?? "Your voice", text ? "" : "voice");
    line.append(element("span", "", "note"));
    const isTimed = this.#utterances.every(({ outcome }) => outcome); // it waits behind no other
    this.#utterances.push({ line, sentAt: isTimed ? now() : null });
    byId("live-said").append(line);
    byId("live-said").scrollTop = byId("live-said").scrollHeight;
  }

  speechStarted({ utterance, frame }) {
    this.#utterances[utterance].start = frame;
  }

  speechEnded({ utterance, frame, seconds }) {
    Object.assign(this.#utterances[utterance], { end: frame, seconds });
  }

  // How many seconds of the last utterance have come back in the video. The server speaks them in order.
  get secondsReturned() {
    if (this.#utterances.at(-1).start === undefined) return 0;
    const earlier = this.#utterances.slice(0, -1).reduce((sum, { seconds = 0 }) => sum + seconds, 0);
    return Math.max(0, this.player.speechSeconds - earlier);
  }

  // Nothing more of what has been sent will be heard, even if the server had finished it.
  cutOff() {
    this.#showUtterances();
    for (const each of this.#utterances) each.outcome ??= this.player.shown >= each.start ? "cut off" : "not said";
    this.#showUtterances();
  }

  // Call it several times a second.
  update() {
    const { received } = this.player;
    if (received !== this.#arrivals.at(-1).frames) this.#arrivals.push({ at: now(), frames: received });
    const silence = now() - this.#arrivals.at(-1).at;
    const patience = isServerAnswering() ? Math.max(3, 3 * this.windowSeconds) : this.windowSeconds;
    const stalled = silence > patience;
    const speaking = this.#showUtterances();
    const activity = stalled ? "stalled" : speaking ? "speaking" : "idle";
    byId("live").dataset.activity = activity;
    setText(byId("live-state"), { stalled: "No video is arriving", speaking: "Speaking", idle: "Live" }[activity]);

    const rate = stalled ? null : this.#frameRate();
    setText(byId("live-rate"), rate ? `${rate.toFixed(1)} fps` : "–");
    const slow = `This server, or the network, cannot keep real time (${FPS} fps), so the video pauses.`;
    const lost = `The server has sent nothing for ${Math.floor(silence)} s. If this lasts, press Stop and then Start.`;
    setText(byId("live-slow"), stalled ? lost : rate && rate < REAL_TIME ? slow : "");
  }

  finish() {
    this.cutOff();
    delete byId("live").dataset.activity;
    setText(byId("live-slow"), "");
    setText(byId("live-rate"), "–");
  }

  // Returns whether the frame that is shown has speech.
  #showUtterances() {
    const { shown } = this.player;
    let speaking = false;
    for (const each of this.#utterances) {
      if (each.sentAt && !each.outcome && shown >= each.start) {
        setText(byId("live-delay"), `${(now() - each.sentAt).toFixed(1)} s`);
        each.sentAt = null;
      }
      if (shown + 1 >= each.end) each.outcome ??= each.seconds ? "said" : "not said";
      const state = each.outcome ?? (shown >= each.start ? "speaking" : "waiting");
      setText(each.line.lastChild, (each.line.dataset.state = state));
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
