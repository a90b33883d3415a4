// The tabs for a recording or a text, and what goes with a text: its voices, and a script to load it from.

import { post } from "./api.js";
import { byId, setText } from "./dom.js";
import { selectTab, startTabs } from "./tabs.js";
import { voicePicker } from "./voices.js";

export class SpeechControls {
  constructor(draft) {
    const { voices } = draft.widgets;
    startTabs(byId("speech-tabs"), (speech) => draft.update({ speech }));
    const [first, second] = byId("field-voice").querySelectorAll(".voice-picker");
    Object.assign(this, { draft, second });
    this.selects = { voice: voicePicker(first, voices), second_voice: voicePicker(second, voices, 1) };
    for (const [name, select] of Object.entries(this.selects)) select.onchange = () => draft.update({ [name]: select.value });
    byId("dialogue-hint").hidden = voices.length < 2;

    const picker = byId("script-file");
    byId("load-script").onclick = () => picker.click();
    picker.onchange = () => {
      if (picker.files.length) this.#loadScript(picker.files[0]);
      picker.value = ""; // or the same file could not be chosen twice
    };
  }

  showValues() {
    selectTab(byId("speech-tabs"), this.draft.values.speech);
    for (const [name, select] of Object.entries(this.selects)) {
      const value = this.draft.values[name];
      select.value = this.draft.widgets.voices.indexOf(value) === Number(name === "second_voice") ? "" : value;
    }
  }

  showDialogue(isDialogue) {
    this.second.hidden = !isDialogue || this.draft.widgets.voices.length < 2;
    setText(byId("field-voice").querySelector("label span"), this.second.hidden ? "Voice" : "Speaker 1");
  }

  async #loadScript(file) {
    const show = (message, kind) => Object.assign(byId("script-result"), { textContent: message, className: kind });
    try {
      const { text, notes } = await post(`page/script?name=${encodeURIComponent(file.name)}`, file);
      this.draft.set({ text });
      show(notes.join(" "), "note");
    } catch (error) {
      show(error.message, "failure");
    }
  }
}
