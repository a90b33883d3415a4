// One <video> that plays a job as it grows, from /stream, and its whole file once there is one.

import { call, videoUrl } from "./api.js";
import { FPS, once, sleep } from "./dom.js";
import { isLiveShown } from "./modes.js";

export const Source = window.MediaSource ?? window.ManagedMediaSource; // an iPhone has only the second
export const CODECS = 'video/mp4; codecs="avc1.640033, mp4a.40.2"';
export const LEAD = 4 / FPS; // seconds by which the stream's clock starts late
const RETRY = 3000; // milliseconds before a source that failed is opened again

export class Player {
  autoplay = false; // a video that was waited for starts by itself
  #job = null;
  #mode = null; // "stream" or "file"
  #failedAt = null;
  #streaming = null; // an AbortController

  constructor(video) {
    this.video = video;
    video.disableRemotePlayback = true; // or ManagedMediaSource never opens
    video.onerror = () => (this.#failedAt = Date.now());
  }

  // Called with each update of the job that is shown. Returns whether there is something to play.
  follow(job, reachable) {
    const remade = job?.windows_done < this.#job?.windows_done;
    if (job?.id !== this.#job?.id || remade) this.#clear();
    this.#job = job;
    const { video } = this;
    const failed = this.#failedAt !== null;
    const due = !this.#mode || (failed && this.#failedAt < Date.now() - RETRY);
    if (job?.has_video) {
      const watching = !video.paused && !video.seeking && !failed;
      if (reachable && (due || (this.#mode === "stream" && !watching))) this.#open("file", videoUrl(job));
    } else if (job && !job.completed_at) {
      this.autoplay = true;
      if (reachable && due && job.windows_done && !job.live && Source?.isTypeSupported(CODECS)) this.#stream(job);
    } else if (this.#mode) {
      this.#clear();
    }
    return Boolean(this.#mode);
  }

  // After an outage, a connection may be dead without having said so.
  reconnect() {
    if (this.#streaming || this.#failedAt !== null || this.video.readyState < this.video.HAVE_FUTURE_DATA) {
      this.#failedAt = 0;
    }
  }

  #clear() {
    this.#release();
    [this.#mode, this.autoplay] = [null, false];
    this.video.removeAttribute("src");
    this.video.load();
  }

  #release() {
    this.#streaming?.abort();
    [this.#streaming, this.#failedAt] = [null, null];
    URL.revokeObjectURL(this.video.src);
  }

  // Changes the source, and keeps the viewer's place.
  #open(mode, url) {
    const { video } = this;
    const [time, play] = [video.currentTime, video.played.length ? !video.paused : this.autoplay];
    this.#release();
    this.#mode = mode;
    video.src = url;
    video.currentTime = time;
    if (!play || isLiveShown()) return;
    video.play().catch((error) => {
      if (error.name !== "NotAllowedError") return;
      video.muted = true; // sound needs a click first
      video.play().catch(() => {});
    });
  }

  async #stream(job) {
    const source = new Source();
    this.#open("stream", URL.createObjectURL(source));
    const { signal } = (this.#streaming = new AbortController());
    try {
      await once(source, "sourceopen");
      source.duration = Number(job.seconds);
      const buffer = source.addSourceBuffer(CODECS);
      buffer.timestampOffset = -LEAD;
      const response = await fetch(`v1/videos/${job.id}/stream`, { signal });
      if (!response.ok) throw new Error(response.statusText);
      const reader = response.body.getReader();
      for (let read; !(read = await reader.read()).done;) await append(buffer, read.value);
      // Behind a proxy, a server that stops can look like the end of the stream.
      if (!(await call("GET", `v1/videos/${job.id}`)).completed_at) throw new Error("The stream broke off.");
      source.endOfStream();
      if (!signal.aborted) this.#streaming = null;
    } catch {
      if (!signal.aborted) this.#failedAt = Date.now();
    }
  }
}

export async function append(buffer, bytes) {
  for (;;) {
    try {
      buffer.appendBuffer(bytes);
      return await once(buffer, "updateend");
    } catch (error) {
      if (error.name !== "QuotaExceededError") throw error;
      await sleep(1000); // the browser makes room as the viewer moves on
    }
  }
}
