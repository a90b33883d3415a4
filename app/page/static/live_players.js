// Plays a live session. It counts the frames that it has `received`, and knows which is `shown`.

import { FPS, once } from "./dom.js";
import { CODECS, LEAD, Source, append } from "./player.js";

export const SAMPLE_RATE = 48_000;

// Plays a fragmented MP4, which comes a second or so at a time.
export class Mp4Player {
  static MARGIN = 0.15; // seconds kept in hand, for a fragment that is a little late
  static MAX_LAG = 0.6; // and how many it may fall behind before it skips
  received = 0;
  #buffer; // a promise of the SourceBuffer, once all that came before has been appended

  constructor(video, onError) {
    if (!Source?.isTypeSupported(CODECS)) throw new Error("This browser cannot play a live H.264 stream.");
    const source = new Source();
    URL.revokeObjectURL(video.src);
    Object.assign(this, { video, onError });
    Object.assign(video, { disableRemotePlayback: true, src: URL.createObjectURL(source) });
    this.#buffer = once(source, "sourceopen").then(() =>
      Object.assign(source.addSourceBuffer(CODECS), { timestampOffset: -LEAD }),
    );
  }

  get shown() {
    return this.received ? Math.floor(this.video.currentTime * FPS) : -1;
  }

  append(bytes) {
    this.#buffer = this.#buffer.then(async (buffer) => {
      await append(buffer, bytes);
      if (buffer.buffered.length) this.#follow(buffer.buffered.end(buffer.buffered.length - 1));
      return buffer;
    });
    this.#buffer.catch((error) => this.onError?.(error));
  }

  close() {
    this.onError = null;
    this.video.pause();
  }

  #follow(end) {
    const { video } = this;
    const start = this.received / FPS;
    if (!this.onError) return;
    if (start - video.currentTime > Mp4Player.MAX_LAG) video.currentTime = start - Mp4Player.MARGIN;
    if (!start) setTimeout(() => this.onError && video.play().catch(() => {}), 1000 * Mp4Player.MARGIN);
    [this.received, video.hidden] = [Math.round(end * FPS), false];
  }
}
