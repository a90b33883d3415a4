// The two ways to play a live session. Each counts the frames that it has `received`, and knows which is `shown`.

import { FPS, once } from "./dom.js";
import { CODECS, LEAD, Source, append } from "./player.js";

export const SAMPLE_RATE = 48_000;

// Browsers offer WebCodecs only on localhost or over HTTPS.
export async function openPlayer(canvas, video, onError) {
  const support = await window.VideoDecoder?.isConfigSupported(FramePlayer.DECODING);
  return support?.supported ? new FramePlayer(canvas, onError) : new Mp4Player(video, onError);
}

// Plays each frame as it comes. The sound's clock decides when its picture is drawn.
class FramePlayer {
  static DECODING = { codec: "avc1.42E033", optimizeForLatency: true };
  static JITTER = 3 / FPS; // seconds kept in hand
  static MAX_LAG = 0.6; // seconds of backlog, past which frames are skipped
  format = "frames";
  received = 0;
  shown = -1;
  #audio = new AudioContext({ sampleRate: SAMPLE_RATE });
  #endsAt = 0; // the sound that is queued, on its clock
  #dueAt = new Map(); // by frame, for those to draw
  #decoder;

  constructor(canvas, onError) {
    this.canvas = canvas;
    this.#decoder = new VideoDecoder({ output: (picture) => this.#draw(picture), error: onError });
    this.#decoder.configure(FramePlayer.DECODING);
  }

  append(bytes) {
    const header = new DataView(bytes);
    const [index, isKey] = [header.getUint32(0, true), header.getUint16(6, true) & 1];
    const samples = new Int16Array(bytes, 8, SAMPLE_RATE / FPS);
    this.received = index + 1;
    this.#dueAt.set(index, performance.now() + 1000 * this.#play(samples));
    const data = new Uint8Array(bytes, 8 + samples.byteLength);
    if (this.#decoder.state !== "configured") return;
    this.#decoder.decode(new EncodedVideoChunk({ type: isKey ? "key" : "delta", timestamp: index, data }));
  }

  close() {
    if (this.#decoder.state !== "closed") this.#decoder.close();
    this.#audio.close();
  }

  // Returns in how many seconds it will be heard.
  #play(samples) {
    const now = this.#audio.currentTime;
    if (this.#audio.state !== "running") return 0;
    if (this.#endsAt < now) this.#endsAt = now + FramePlayer.JITTER;
    const wait = this.#endsAt - now;
    if (wait > FramePlayer.MAX_LAG) return wait;
    const buffer = new AudioBuffer({ length: samples.length, sampleRate: SAMPLE_RATE });
    buffer.copyToChannel(Float32Array.from(samples, (sample) => sample / 32768), 0);
    const node = new AudioBufferSourceNode(this.#audio, { buffer });
    node.connect(this.#audio.destination);
    node.start(this.#endsAt);
    this.#endsAt += 1 / FPS;
    return wait + (this.#audio.outputLatency ?? 0);
  }

  #draw(picture) {
    const { canvas } = this;
    const index = picture.timestamp;
    const bitmap = createImageBitmap(picture).finally(() => picture.close()); // a decoder stalls while its frames are held
    const paint = async () => {
      const image = await bitmap;
      if (index < this.shown || this.#decoder.state === "closed") return image.close();
      if (this.shown < 0) Object.assign(canvas, { width: image.width, height: image.height, hidden: false });
      canvas.getContext("bitmaprenderer").transferFromImageBitmap(image);
      this.shown = index;
    };
    setTimeout(paint, this.#dueAt.get(index) - performance.now());
    this.#dueAt.delete(index);
  }
}

// Plays a fragmented MP4, which comes a second or so at a time.
class Mp4Player {
  static MARGIN = 0.15; // seconds kept in hand, for a fragment that is a little late
  static MAX_LAG = 0.6; // and how many it may fall behind before it skips
  format = "mp4";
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
