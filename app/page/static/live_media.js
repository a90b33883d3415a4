// A live session's microphone, its player, and the figures that are measured between the two.

import { openDevice } from "./capture.js";
import { once } from "./dom.js";
import { CODECS, LEAD, Source, append } from "./player.js";

export const SAMPLE_RATE = 48_000;
const MARGIN = 0.15; // seconds that the player keeps in hand, for a window that is a little late
const MAX_LAG = 0.6; // and how many it may fall behind before it skips

// Calls `onPiece` with 16-bit sound, until the function that is returned is called.
export async function openMicrophone(onPiece) {
  const stream = await openDevice("microphone");
  const context = new AudioContext({ sampleRate: SAMPLE_RATE });
  await context.audioWorklet.addModule(new URL("microphone_worklet.js", import.meta.url));
  const mono = { numberOfOutputs: 0, channelCount: 1, channelCountMode: "explicit" };
  const node = new AudioWorkletNode(context, "pcm", mono);
  node.port.onmessage = ({ data }) => onPiece(data);
  context.createMediaStreamSource(stream).connect(node);
  return () => {
    node.port.onmessage = null;
    for (const track of stream.getTracks()) track.stop();
    context.close();
  };
}

export class LivePlayer {
  #source;
  #buffer; // a promise of the SourceBuffer, once all that came before has been appended

  constructor(video) {
    if (!Source?.isTypeSupported(CODECS)) throw new Error("This browser cannot play a live H.264 stream.");
    [this.video, this.#source] = [video, new Source()];
    URL.revokeObjectURL(video.src);
    Object.assign(video, { disableRemotePlayback: true, src: URL.createObjectURL(this.#source) });
    this.#buffer = once(this.#source, "sourceopen").then(() =>
      Object.assign(this.#source.addSourceBuffer(CODECS), { timestampOffset: -LEAD }),
    );
  }

  append(bytes) {
    return (this.#buffer = this.#buffer.then(async (buffer) => (await append(buffer, bytes), buffer)));
  }

  // The newest window starts at that time. Returns in how many seconds it will be shown.
  async follow(start) {
    const { video } = this;
    await this.#buffer;
    if (start - video.currentTime > MAX_LAG) video.currentTime = start - MARGIN;
    if (start === 0) setTimeout(() => video.play().catch(() => {}), 1000 * MARGIN);
    return Math.max(0, start - video.currentTime) + (video.paused ? MARGIN : 0);
  }

  async end() {
    await this.#buffer;
    if (this.#source.readyState === "open") this.#source.endOfStream();
  }
}

const now = () => performance.now() / 1000;

// The frame rate over the last windows, and the delay from speech to the picture that shows it.
export class Meter {
  #arrivals = [];
  #spoken = 0; // the seconds of speech that have been in a window
  #quiet = true; // the last window had none
  #utterance = null;

  constructor({ fps, window_seconds }) {
    Object.assign(this, { fps, windowSeconds: window_seconds });
  }

  // Speech starts to be sent. It cannot be timed while earlier speech is still on its way.
  startUtterance({ flowing }) {
    this.#utterance = this.#quiet ? { at: now(), before: this.#spoken, flowing } : null;
    this.#quiet = false;
  }

  endUtterance() {
    this.#utterance = null;
  }

  // Either figure is undefined if this window says nothing about it.
  measure({ speech_seconds: spoken }, shownIn) {
    const arrivals = (this.#arrivals = [...this.#arrivals.slice(-5), now()]);
    const frames = this.fps * this.windowSeconds * (arrivals.length - 1);
    const rate = frames ? frames / (now() - arrivals[0]) : undefined;
    const utterance = this.#utterance;
    [this.#quiet, this.#spoken] = [spoken === this.#spoken && !utterance, spoken];
    if (!utterance || spoken === utterance.before) return { rate };
    const delay = now() + shownIn - utterance.at;
    if (!utterance.flowing) this.endUtterance();
    // A microphone's speech runs up to the window's end, and was sent as it was spoken.
    return { rate, delay: utterance.flowing ? delay + this.windowSeconds - (spoken - utterance.before) : delay };
  }
}
