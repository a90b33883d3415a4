// What a session starts from: a picture, a voice and a prompt. The browser stores them at each change, as it does the form.

import { randomKey } from "./api.js";
import { byId, setText } from "./dom.js";
import { samplePicture } from "./sample.js";
import { deleteBlob, loadBlob, loadValue, onBlobDeleted, saveBlob, saveValue } from "./storage.js";
import { voicePicker } from "./voices.js";

const MAX_PICTURE_BYTES = 25e6;

export class LiveSetup {
  picture = null; // a File
  #pictureKey = null; // of its stored copy
  #borrowedKey; // of the form's file, while that is the picture

  // `showProblem` is called with what is wrong, or with "" when nothing is.
  constructor(voices, showProblem) {
    this.showProblem = showProblem;
    this.voice = voicePicker(byId("live-setup").querySelector(".voice-picker"), voices);
    const picker = byId("live-file");
    byId("live-choose").onclick = () => picker.click();
    picker.onchange = () => {
      if (picker.files.length) this.choose(picker.files[0]);
      picker.value = ""; // or the same file could not be chosen twice
    };
    byId("live-sample").onclick = () =>
      samplePicture().then((file) => this.choose(file), (error) => showProblem(error.message));
    byId("live-clear").onclick = () => {
      byId("live-prompt").value = this.voice.value = "";
      this.choose(null);
      byId("live-choose").focus();
    };
    byId("live-prompt").oninput = this.voice.onchange = () => this.#save();
    onBlobDeleted((key) => key === this.#pictureKey && saveBlob(key, this.picture));
  }

  get settings() {
    return { prompt: byId("live-prompt").value.trim(), voice: this.voice.value };
  }

  async restore() {
    const { pictureKey, prompt = "", voice = "" } = loadValue("live-setup") ?? {};
    byId("live-prompt").value = prompt;
    this.voice.value = voice;
    if (this.voice.selectedIndex < 0) this.voice.value = ""; // the server no longer has that voice
    const picture = pictureKey && (await loadBlob(pictureKey));
    if (picture) {
      [this.picture, this.#pictureKey] = [picture, pictureKey];
      await saveBlob(pictureKey, picture); // which keeps it from expiring
    }
    this.#showPicture();
    this.#save();
  }

  // Takes a File, or null to clear the picture.
  async choose(file) {
    if (file?.size > MAX_PICTURE_BYTES) return this.showProblem(`${file.name} is too large: the limit is 25 MB.`);
    if (this.#pictureKey) deleteBlob(this.#pictureKey);
    [this.picture, this.#pictureKey] = [file, file && randomKey()];
    this.#borrowedKey = undefined;
    this.showProblem("");
    this.#showPicture();
    this.#save();
    const isStored = !file || (await saveBlob(this.#pictureKey, file));
    if (!isStored) this.showProblem("This browser could not store the picture, so a reload would lose it.");
  }

  // Until a picture is chosen here, that of the form's `FileInput` serves. No second copy of it is stored.
  async borrow(input) {
    const file = input?.file;
    const blob = file && file.size <= MAX_PICTURE_BYTES ? await input.read() : null;
    if (this.#pictureKey || this.#borrowedKey === file?.key) return;
    [this.picture, this.#borrowedKey] = [blob && new File([blob], file.name), file?.key];
    this.showProblem("");
    this.#showPicture();
  }

  #showPicture() {
    const image = byId("live-picture");
    URL.revokeObjectURL(image.src);
    byId("live-player").hidden = byId("live-canvas").hidden = image.hidden = true;
    byId("live-waiting").hidden = Boolean(this.picture);
    setText(byId("live-name"), this.picture?.name ?? "");
    image.onload = () => (image.hidden = !this.picture); // the server reads more formats than browsers show
    if (this.picture) image.src = URL.createObjectURL(this.picture);
  }

  #save() {
    const stored = { pictureKey: this.#pictureKey, ...this.settings };
    saveValue("live-setup", stored, { shared: true });
    byId("live-clear").hidden = !Object.values(stored).some(Boolean);
  }
}
