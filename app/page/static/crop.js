// The preview of the source: all of it, with what the video leaves out dimmed, the focus, and the speakers' boxes.

import { byId, element, setChildren, setText } from "./dom.js";

// A box is [left, top, right, bottom], in fractions of the picture.
function place(node, [left, top, right, bottom]) {
  node.style.inset = [top, 1 - right, 1 - bottom, left].map((fraction) => `${100 * fraction}%`).join(" ");
  return node;
}

// Calls back with the point that was clicked, as the setting spells it, or with "" for the centre.
export function onFocusChosen(callback) {
  const frame = byId("crop").querySelector(".frame");
  frame.onclick = ({ clientX, clientY }) => {
    const { left, top, width, height } = frame.getBoundingClientRect();
    const point = [(clientX - left) / width, (clientY - top) / height];
    callback(point.map((fraction) => Math.min(1, Math.max(0, fraction)).toFixed(2)).join(","));
  };
  byId("recentre").onclick = () => callback("");
}

export function showCrop(crop) {
  const figure = byId("crop");
  figure.hidden = !crop;
  if (!crop) return;
  const image = figure.querySelector("img");
  if (image.src !== crop.image) image.src = crop.image;
  place(figure.querySelector(".kept"), crop.kept);
  setChildren(figure.querySelector(".speakers"), crop.speakers, (box, index) => place(element("b", index + 1), box));
  figure.querySelector(".focus").hidden = byId("recentre").hidden = !crop.focus;
  if (crop.focus) place(figure.querySelector(".focus"), [...crop.focus, ...crop.focus]);
  const hint = crop.focus || crop.kept.join() === "0,0,1,1" ? "" : " Click to move it.";
  setText(figure.querySelector("figcaption span"), `The video shows the bright part, at ${crop.size}.${hint}`);
}
