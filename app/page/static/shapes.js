// The buttons for the video's shape and for 1080p. They set `size` and `output_size`, and show what those hold.

import { byId } from "./dom.js";

const FULL_HD = { landscape: "1920x1080", portrait: "1080x1920", square: "1080x1080" };

function shapeOf(size) {
  const [width, height] = size.split("x").map(Number);
  if (!height) return null;
  return width === height ? "square" : width > height ? "landscape" : "portrait";
}

export class ShapeButtons {
  videoSize = ""; // of the last preview

  constructor(draft) {
    this.draft = draft;
    for (const button of this.#buttons) button.onclick = () => this.#set(button.dataset.shape, this.#isFullHd);
    byId("full-hd").onclick = () => this.#set(this.#shape, !this.#isFullHd);
  }

  showValues() {
    for (const button of this.#buttons) button.ariaPressed = button.dataset.shape === this.#shape;
    byId("full-hd").ariaPressed = this.#isFullHd;
  }

  get #buttons() {
    return byId("shapes").querySelectorAll("[data-shape]");
  }

  // "" is automatic, and null a size by name.
  get #shape() {
    const size = this.draft.values.output_size || this.draft.values.size;
    return size ? shapeOf(size) : "";
  }

  get #isFullHd() {
    return Object.values(FULL_HD).includes(this.draft.values.output_size);
  }

  #set(shape, fullHd) {
    if (shape === "" && this.#isFullHd) fullHd = false; // an output size is a shape too
    if (fullHd) shape ||= shapeOf(this.videoSize);
    this.draft.set({ size: this.draft.widgets.shapes[shape] ?? "", output_size: fullHd ? FULL_HD[shape] : "" });
  }
}
