// The preview of the source, on which one points: at the crop, at a face, and at where the speakers are.
// A box is [left, top, right, bottom], and a point [x, y], in fractions of the picture.

import { byId, setText } from "./dom.js";

const ARROWS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };
const KEY_STEP = 0.04;
const MIN_SIDE = 0.04;
const DRAG_PIXELS = 4; // a press that moves less is a click
const NEW_BOX = [0.35, 0.2, 0.65, 0.7];

const clamp = (value, low, high) => Math.min(Math.max(value, low), high);
const centre = ([left, top, right, bottom]) => [(left + right) / 2, (top + bottom) / 2];
const spanning = ([x1, y1], [x2, y2]) => [Math.min(x1, x2), Math.min(y1, y2), Math.max(x1, x2), Math.max(y1, y2)];

function moved([left, top, right, bottom], [dx, dy]) {
  [dx, dy] = [clamp(dx, -left, 1 - right), clamp(dy, -top, 1 - bottom)];
  return [left + dx, top + dy, right + dx, bottom + dy];
}

function resized([left, top, right, bottom], [dx, dy]) {
  return [left, top, clamp(right + dx, left + MIN_SIDE, 1), clamp(bottom + dy, top + MIN_SIDE, 1)];
}

function place(node, [left, top, right, bottom]) {
  node.style.inset = [top, 1 - right, 1 - bottom, left].map((fraction) => `${100 * fraction}%`).join(" ");
}

export class CropEditor {
  #figure = byId("crop");
  #frame = this.#figure.querySelector(".frame");
  #boxNodes = [...this.#figure.querySelectorAll(".box")];
  #crop = null; // as `_crop` in preview.py gives it, with the changes that the server has yet to see
  #editing = false;

  constructor(draft) {
    this.draft = draft;
    this.#frame.onpointerdown = (event) => event.button === 0 && this.#drag(event);
    this.#frame.onkeydown = (event) => this.#nudge(event);
    byId("recentre").onclick = () => {
      draft.set({ focus: "", boxes: "" });
      this.#frame.focus();
    };
    byId("swap").onclick = () => this.#setBoxes(this.#crop.boxes.toReversed());
    byId("add-box").onclick = () => {
      this.#setBoxes([NEW_BOX]);
      this.#boxNodes[0].focus();
    };
  }

  show(crop) {
    if (this.#editing && crop) return;
    this.#crop = structuredClone(crop);
    this.#figure.hidden = !crop;
    if (!crop) return;
    const image = this.#figure.querySelector("img");
    if (image.src !== crop.image) image.src = crop.image;
    this.#draw();
  }

  #draw() {
    const { kept, boxes, face_only: faceOnly, size } = this.#crop;
    this.#figure.dataset.faceOnly = faceOnly;
    place(this.#figure.querySelector(".kept"), kept);
    this.#boxNodes.forEach((node, index) => {
      node.hidden = !boxes[index];
      node.ariaLabel = faceOnly ? "The face to dub" : `Speaker ${index + 1}`;
      if (boxes[index]) place(node, boxes[index]);
    });
    byId("recentre").hidden = !(this.draft.values.focus || this.draft.values.boxes);
    byId("swap").hidden = boxes.length < 2;
    byId("add-box").hidden = boxes.length || !(faceOnly || byId("second-speaker").dataset.offered === "true");
    setText(byId("add-box"), faceOnly ? "Mark the face" : "Mark who speaks");
    const isWhole = kept.join() === "0,0,1,1";
    let caption = isWhole ? `The video shows all of it, at ${size}.` : `The video shows the bright part, at ${size}.`;
    if (boxes.length) caption += " Drag a box onto its speaker.";
    else if (!isWhole) caption += " Drag it, or click a face.";
    if (faceOnly) caption = boxes.length ? "This face will be dubbed. To choose another, click it." : "";
    if (faceOnly && this.draft.values.boxes) caption = "The face in this box will be dubbed. The box stays put in every shot.";
    setText(this.#figure.querySelector("figcaption span"), caption);
  }

  #drag(press) {
    const { left, top, width, height } = this.#frame.getBoundingClientRect();
    const pointOf = ({ clientX: x, clientY: y }) => [clamp((x - left) / width, 0, 1), clamp((y - top) / height, 0, 1)];
    const [from, before] = [pointOf(press), structuredClone(this.#crop)];
    const index = this.#boxNodes.indexOf(press.target.closest(".box"));
    const change = press.target.matches(".handle") ? resized : moved;
    this.#frame.setPointerCapture(press.pointerId);
    this.#frame.onpointermove = (event) => {
      this.#editing ||= Math.hypot(event.clientX - press.clientX, event.clientY - press.clientY) > DRAG_PIXELS;
      if (!this.#editing || !this.#crop) return;
      const to = pointOf(event);
      const delta = [to[0] - from[0], to[1] - from[1]];
      if (index >= 0) this.#crop.boxes[index] = change(before.boxes[index], delta);
      else if (before.face_only) this.#crop.boxes = [resized(spanning(from, to), [0, 0])];
      else this.#crop.kept = moved(before.kept, delta);
      this.#draw();
    };
    this.#frame.onpointerup = this.#frame.onpointercancel = ({ type }) => {
      const dragged = this.#editing;
      this.#frame.onpointermove = this.#frame.onpointerup = this.#frame.onpointercancel = null;
      this.#editing = false;
      if (!this.#crop) return;
      if (type === "pointercancel") this.show(before);
      else if (!dragged) this.#setFocus(from);
      else if (index >= 0 || before.face_only) this.#setBoxes(this.#crop.boxes);
      else this.#setFocus(centre(this.#crop.kept));
    };
  }

  #nudge(event) {
    if (!(event.key in ARROWS)) return;
    event.preventDefault();
    const delta = ARROWS[event.key].map((direction) => direction * KEY_STEP);
    const [crop, index] = [this.#crop, this.#boxNodes.indexOf(event.target)];
    if (index >= 0) {
      this.#setBoxes(crop.boxes.with(index, (event.shiftKey ? resized : moved)(crop.boxes[index], delta)));
    } else if (crop.face_only) {
      this.#setFocus(centre(moved([...(crop.focus ?? [0.5, 0.5]), ...(crop.focus ?? [0.5, 0.5])], delta)));
    } else {
      crop.kept = moved(crop.kept, delta);
      this.#setFocus(centre(crop.kept));
    }
  }

  // Of a face to dub, the focus or the box tells which, and never both.
  #setFocus(point) {
    this.#crop.focus = point;
    const focus = point.map((fraction) => fraction.toFixed(2)).join(",");
    this.draft.set(this.#crop.face_only ? { focus, boxes: "" } : { focus });
    this.#draw();
  }

  #setBoxes(boxes) {
    const { source_size: sides, face_only: faceOnly, focus } = this.#crop;
    this.#crop.boxes = boxes;
    const pixels = boxes.map((box) => box.map((edge, at) => Math.round(clamp(edge, 0, 1) * sides[at % 2])));
    // A focus that the server found by itself is kept, or the crop would jump.
    this.draft.set({ boxes: pixels.join(";"), focus: faceOnly ? "" : (focus?.join() ?? "") });
    this.#draw();
  }
}
