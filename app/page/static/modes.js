// The tabs at the top: animate, dub and live. The first two share the form.

import { byId, pauseSound } from "./dom.js";
import { loadValue, saveValue } from "./storage.js";
import { selectTab, startTabs } from "./tabs.js";

export const isLiveShown = () => !byId("live").hidden;

export function startModes({ onFormMode, onLive }) {
  startTabs(byId("modes"), (mode) => {
    showMode(mode);
    if (mode === "live") onLive();
    else onFormMode(mode);
  });
  if (loadValue("mode") === "live") showMode("live");
}

export function showMode(mode) {
  selectTab(byId("modes"), mode);
  byId("columns").hidden = mode === "live";
  byId("live").hidden = mode !== "live";
  if (mode === "live") pauseSound(byId("columns"));
  saveValue("mode", mode);
}
