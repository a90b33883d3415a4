// A choice of voice, by a name that can be read, with a button to hear it.

import { downloadVoice } from "./api.js";
import { setText } from "./dom.js";
import { plainWords } from "./words.js";

const PIPER_NAME = /^([a-z]{2,3})_([A-Z]{2})-(\w+)-(\w+)$/;
const capitalize = (name) => name.replaceAll("_", " ").replace(/(^| )\p{L}/gu, (start) => start.toUpperCase());

function readable(name) {
  const [, language, region, speaker] = name.match(PIPER_NAME) ?? [];
  if (!speaker) return capitalize(name);
  const accent = new Intl.DisplayNames("en", { type: "language" }).of(`${language}-${region}`);
  return `${speaker === "ljspeech" ? "LJ Speech" : capitalize(speaker)}, ${accent}`;
}

// Fills in templates/voice.html, and returns its <select>. The voice that a request gets by default has the value "".
export function voicePicker(root, names, defaultIndex = 0) {
  const [select, button, audio, problem] = ["select", "button", "audio", "p"].map((tag) => root.querySelector(tag));
  const labels = names.map(readable);
  const label = (index) => (labels.filter((each) => each === labels[index]).length > 1 ? names[index] : labels[index]);
  select.replaceChildren(...names.map((name, index) => new Option(label(index), index === defaultIndex ? "" : name)));
  select.value = "";
  button.onclick = async () => {
    if (button.ariaBusy === "true") return;
    button.ariaBusy = "true";
    setText(problem, "");
    try {
      URL.revokeObjectURL(audio.src);
      audio.src = URL.createObjectURL(await downloadVoice(names[select.selectedIndex]));
      if (root.offsetParent) await audio.play(); // the user may have gone on meanwhile
    } catch (error) {
      if (error.name !== "AbortError") setText(problem, plainWords(error.message)); // paused as it began to play
    }
    button.ariaBusy = "false";
  };
  return select;
}
