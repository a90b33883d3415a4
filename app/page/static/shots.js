// The shots that were found in a video to dub, each with the face that will be dubbed or the reason why none will.

import { byId, element, setChildren } from "./dom.js";

export function showShots(shots) {
  const shown = shots?.filter((shot) => shot.image) ?? [];
  byId("shots").hidden = !shown.length;
  const more = shots?.length - shown.length;
  setChildren(byId("shots"), more > 0 ? [...shown, more] : shown, (shot) =>
    shot.image ? entry(shot) : element("li", `and ${shot} more`, "note"),
  );
}

function entry({ image, start, end, face, faces, skipped }) {
  const picture = element("div");
  picture.append(Object.assign(new Image(), { src: image, alt: "" }));
  if (face) {
    const [left, top, right, bottom] = face;
    const inset = [top, 1 - right, 1 - bottom, left].map((fraction) => `${100 * fraction}%`).join(" ");
    picture.appendChild(element("b")).style.inset = inset;
  }
  const dubbed = faces > 1 ? `1 of ${faces} faces will be dubbed` : "Will be dubbed";
  const outcome = skipped ? `Will be kept: ${skipped}` : dubbed;
  const item = element("li", "", skipped ? "skipped" : "");
  item.append(picture, element("p", `${start.toFixed(1)} to ${end.toFixed(1)} s`), element("p", outcome, "note"));
  return item;
}
