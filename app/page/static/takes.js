// The takes of one request, side by side. They follow the player without sound, so that they can be compared.

import { thumbnailUrl, videoUrl } from "./api.js";
import { byId, setText } from "./dom.js";
import { badge, takeNumber } from "./job.js";

export class Takes {
  #strip = byId("takes");

  constructor(player, onChoose) {
    this.#strip.onclick = ({ target }) => target.closest("button") && onChoose(target.closest("button").dataset.id);
    const follow = () => {
      for (const video of this.#strip.querySelectorAll("video[src]")) {
        if (player.paused || Math.abs(video.currentTime - player.currentTime) > 0.2) video.currentTime = player.currentTime;
        if (player.paused) video.pause();
        else video.play().catch(() => {});
      }
    };
    for (const name of ["playing", "pause", "seeked", "timeupdate"]) player.addEventListener(name, follow);
  }

  show(takes, chosen, reachable) {
    const shown = chosen?.takes.length > 1 ? takes : [];
    this.#strip.hidden = !shown.length;
    if (this.#strip.key !== (this.#strip.key = shown.map(({ id }) => id).join())) {
      this.#strip.replaceChildren(...shown.map(() => byId("take").content.firstElementChild.cloneNode(true)));
    }
    shown.forEach((take, index) => {
      const button = this.#strip.children[index];
      const video = button.querySelector("video");
      button.dataset.id = take.id;
      button.ariaCurrent = take === chosen;
      setText(button.querySelector("b"), `Take ${takeNumber(take)}`);
      setText(button.querySelector(".note"), take.status === "completed" ? "" : badge(take, reachable));
      if (!reachable || video.src) return;
      if (take.has_video) Object.assign(video, { src: videoUrl(take) }).removeAttribute("poster");
      else video.poster ||= thumbnailUrl(take);
    });
  }
}
