// "Retake from here": keeps the chosen video up to the player's position, and has the rest made with a new seed.

import { post, randomKey } from "./api.js";
import { FPS, byId, onEnter, setText } from "./dom.js";

export class Retake {
  #panel = byId("retake-panel");
  #isWhole = true;
  #last = null; // {request, key}: after a lost answer, the same request goes under the same key

  constructor(video) {
    this.video = video;
    byId("retake").onclick = () => this.#show(this.#panel.hidden);
    onEnter(byId("retake-prompt"), () => byId("start-retake").click());
    for (const name of ["timeupdate", "seeking"]) video.addEventListener(name, () => this.#describe());
  }

  // Called with each update of the job that is shown.
  follow(job) {
    this.#isWhole = job?.status === "completed";
    byId("retake").hidden = !job?.has_video || job.live; // a session keeps no speech to make it from
    if (job?.id === this.#panel.dataset.id) return;
    this.#panel.dataset.id = job?.id;
    this.#show(false);
    byId("retake-prompt").value = "";
  }

  // Returns the new job's id.
  async submit(job) {
    const changes = { seed: "random", prompt: byId("retake-prompt").value.trim() };
    if (!this.#atEnd) changes.at = this.#seconds; // left out, a cancelled job goes on from its last frame
    const request = JSON.stringify([job.id, changes]);
    if (request !== this.#last?.request) this.#last = { request, key: randomKey() };
    const { id } = await post(`v1/videos/${job.id}/remix`, changes, { idempotencyKey: this.#last.key });
    this.#last = null;
    return id;
  }

  get #seconds() {
    return Math.floor(this.video.currentTime * FPS + 1e-3) / FPS;
  }

  // A streamed video's sound outlasts its last frame a little.
  get #atEnd() {
    return this.video.duration - this.video.currentTime < 2 / FPS;
  }

  #show(open) {
    this.#panel.hidden = !open;
    byId("retake").ariaExpanded = open;
    if (open) this.video.pause();
    this.#describe();
  }

  #describe() {
    const kept = this.#seconds ? `Keeps the first ${this.#seconds} s, and makes the rest` : "Makes all of it";
    const nothingLeft = this.#atEnd && this.#isWhole;
    const plan = `${this.#atEnd ? "Keeps what was made, and makes the rest" : `${kept} again`} with a new seed.`;
    setText(byId("retake-plan"), `${nothingLeft ? "This is the end." : plan} Move the player to choose the place.`);
    byId("start-retake").disabled = nothingLeft;
  }
}
