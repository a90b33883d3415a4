// The preview of the source: all of it, with what the video leaves out dimmed, and the speakers' boxes.

import { byId, element, setChildren, setText } from "./dom.js";

// A box is [left, top, right, bottom], in fractions of the picture.
function place(node, [left, top, right, bottom]) {
  node.style.inset = [top, 1 - right, 1 - bottom, left].map((fraction) => `${100 * fraction}%`).join(" ");
  return node;
}

export function showCrop(crop) {
  const figure = byId("crop");
  figure.hidden = !crop;
  if (!crop) return;
  const image = figure.querySelector("img");
  if (image.src !== crop.image) image.src = crop.image;
  place(figure.querySelector(".kept"), crop.kept);
  setChildren(figure.querySelector(".speakers"), crop.speakers, (box, index) => place(element("b", index + 1), box));
  setText(figure.querySelector("figcaption"), `The video shows the bright part, at ${crop.size}.`);
}
