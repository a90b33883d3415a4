// The two ways to play a live session. Each counts the frames that it has `received`, and knows which is `shown`.
// `speechSeconds` counts the speech in what it has received.
// `muteUntil(frame)` silences what is buffered, and whatever else arrives before that frame.

import { FPS, once } from "./dom.js";
import { PauseMeter } from "./loudness.js";
import { CODECS, LEAD, Source, append } from "./player.js";

export const SAMPLE_RATE = 48_000;
const DECODING = { codec: "avc1.42E033", optimizeForLatency: true };

// Browsers offer WebCodecs only on localhost or over HTTPS, and some have no H.264.
export const canPlayFrames = async () => Boolean((await window.VideoDecoder?.isConfigSupported(DECODING))?.supported);

// Plays frames behind a jitter buffer. The sound's clock leads: a picture is decoded and drawn when its sound is heard.
export class FramePlayer {
  // Seconds in the buffer: to start with, past which pauses are skipped, and past which all of it is dropped.
  static TARGET = 2 / FPS;
  static SKIP_PAUSES = 4 / FPS;
  static LIMIT = 0.5;
  static DECODE_SECONDS = 0.02;
  static MAX_UNDECODED = 3; // frames
  format = "frames";
  received = 0;
  speechSeconds = 0;
  shown = -1;
  #audio = new AudioContext({ sampleRate: SAMPLE_RATE });
  #queue = []; // {chunk, at, sound}, where `at` is on the sound's clock
  #endsAt = 0;
  #pause = new PauseMeter();
  #mutedUntil = 0;
  #decoder;

  constructor(canvas, onError) {
    this.canvas = canvas;
    this.#decoder = new VideoDecoder({ output: (picture) => this.#draw(picture), error: onError });
    this.#decoder.configure(DECODING);
    this.#animate();
  }

  append(bytes) {
    const header = new DataView(bytes);
    const [index, isKey] = [header.getUint32(0, true), header.getUint16(6, true) & 1];
    const samples = new Int16Array(bytes, 8, SAMPLE_RATE / FPS);
    const data = new Uint8Array(bytes, 8 + samples.byteLength);
    const chunk = new EncodedVideoChunk({ type: isKey ? "key" : "delta", timestamp: (index * 1e6) / FPS, data });
    this.received = index + 1;
    this.speechSeconds += header.getUint16(4, true) / SAMPLE_RATE;
    const scheduled = this.#schedule(index < this.#mutedUntil ? samples.fill(0) : samples);
    this.#queue.push({ chunk, ...scheduled });
    this.#decodeDue(); // a tab in the background gets no animation frames
  }

  muteUntil(frame) {
    for (const { sound } of this.#queue) sound?.stop();
    this.#mutedUntil = frame;
  }

  close() {
    if (this.#decoder.state !== "closed") this.#decoder.close();
    this.#audio.close();
  }

  // A frame that is skipped has no sound. Its picture is still decoded, since the next depends on it.
  #schedule(samples) {
    if (this.#audio.state !== "running") return { at: 0 };
    const now = this.#audio.currentTime;
    const buffered = this.#endsAt - now;
    if (this.#pause.measure(samples) > 0 && buffered > FramePlayer.SKIP_PAUSES) return { at: this.#endsAt };
    if (buffered > FramePlayer.LIMIT) {
      for (const frame of this.#queue) {
        frame.sound?.stop();
        frame.at = 0;
      }
    }
    const at = buffered <= 0 || buffered > FramePlayer.LIMIT ? now + FramePlayer.TARGET : this.#endsAt;
    const buffer = new AudioBuffer({ length: samples.length, sampleRate: SAMPLE_RATE });
    buffer.copyToChannel(Float32Array.from(samples, (sample) => sample / 32768), 0);
    const sound = new AudioBufferSourceNode(this.#audio, { buffer });
    sound.connect(this.#audio.destination);
    sound.start(at);
    this.#endsAt = at + 1 / FPS;
    return { at, sound };
  }

  #animate() {
    this.#decodeDue();
    if (this.#decoder.state === "configured") requestAnimationFrame(() => this.#animate());
  }

  #decodeDue() {
    const { state, currentTime, outputLatency = 0 } = this.#audio;
    const heard = state === "running" ? currentTime - outputLatency : Infinity;
    while (this.#decoder.state === "configured" && this.#queue[0]?.at <= heard + FramePlayer.DECODE_SECONDS) {
      const { chunk } = this.#queue.shift();
      if (chunk.type === "key" && this.#decoder.decodeQueueSize > FramePlayer.MAX_UNDECODED) {
        this.#decoder.reset(); // a slow device drops pictures, rather than fall ever further behind the sound
        this.#decoder.configure(DECODING);
      }
      this.#decoder.decode(chunk);
    }
  }

  #draw(picture) {
    const { displayWidth: width, displayHeight: height } = picture;
    if (this.shown < 0) Object.assign(this.canvas, { width, height, hidden: false });
    this.canvas.getContext("2d").drawImage(picture, 0, 0);
    this.shown = Math.round((picture.timestamp * FPS) / 1e6);
    picture.close();
  }
}

// Plays a fragmented MP4, which comes a second or so at a time.
export class Mp4Player {
  static MARGIN = 0.15; // seconds kept in hand, for a fragment that is a little late
  static MAX_LAG = 0.6; // and how many it may fall behind before it skips
  format = "mp4";
  received = 0;
  speechSeconds = 0; // an MP4 does not tell, so it is set from each `window` message
  #buffer; // a promise of the SourceBuffer, once all that came before has been appended
  #mutedUntil = 0;
  #muting;

  constructor(video, onError) {
    if (!Source?.isTypeSupported(CODECS)) throw new Error("This browser cannot play a live H.264 stream.");
    const source = new Source();
    URL.revokeObjectURL(video.src);
    Object.assign(this, { video, onError });
    Object.assign(video, { disableRemotePlayback: true, src: URL.createObjectURL(source) });
    this.#buffer = once(source, "sourceopen").then(() =>
      Object.assign(source.addSourceBuffer(CODECS), { timestampOffset: -LEAD }),
    );
    this.#muting = setInterval(() => this.muteUntil(this.#mutedUntil), 1000 / FPS); // `timeupdate` comes too seldom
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

  muteUntil(frame) {
    this.#mutedUntil = frame;
    this.video.muted = this.video.currentTime * FPS < frame;
  }

  close() {
    clearInterval(this.#muting);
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
