// The tabs at the top: the things that one can do.

import { byId } from "./dom.js";
import { loadValue, saveValue } from "./storage.js";

const tabs = () => [...byId("modes").children];

export const isLiveShown = () => !byId("live").hidden;

// `onChoose` is called with the mode of a tab that the user has opened.
export function startModes(onChoose) {
  for (const tab of tabs()) {
    tab.onclick = () => {
      showMode(tab.dataset.mode);
      onChoose(tab.dataset.mode);
    };
  }
  byId("modes").onkeydown = (event) => {
    const at = tabs().indexOf(event.target);
    const index = { ArrowLeft: at - 1, ArrowRight: at + 1, Home: 0, End: -1 }[event.key];
    if (index === undefined) return;
    event.preventDefault();
    const tab = tabs().at(index % tabs().length);
    tab.focus();
    tab.click();
  };
  if (loadValue("mode") === "live") showMode("live");
}

export function showMode(mode) {
  for (const tab of tabs()) {
    tab.ariaSelected = tab.dataset.mode === mode;
    tab.tabIndex = tab.dataset.mode === mode ? 0 : -1;
  }
  byId("columns").hidden = mode === "live";
  byId("live").hidden = mode !== "live";
  if (mode === "live") byId("player").pause();
  saveValue("mode", mode);
}
