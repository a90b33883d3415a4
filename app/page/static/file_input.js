// One file of the form. The browser holds it, and uploads it again whenever the server lacks it.

import { Unreachable, call, put, randomKey } from "./api.js";
import { openDevice, recordAudio, takePhoto } from "./capture.js";
import { formatBytes, setNotes, setText } from "./dom.js";
import { deleteBlob, loadBlob, onBlobDeleted, saveBlob } from "./storage.js";

const warnBeforeLeaving = (event) => event.preventDefault();

// A browser drags a picture as a file. One of the page's own, dropped on an input, would replace the user's file.
addEventListener("dragstart", (event) => event.target.closest?.("img, video") && event.preventDefault(), true);

export class FileInput {
  file = null; // {key, name, size}. The key names its bytes, in the browser and on the server.
  uploaded = false;
  problem = ""; // with getting the file at all. What is wrong with its content, the server says.
  #blob = null;
  #upload = null; // {done, controller}, while one is under way
  #saved = true;
  #endCapture = null;

  constructor(root, onChange) {
    Object.assign(this, { root, onChange, ...root.querySelector(".file-input").dataset });
    const picker = this.#part("input");
    this.#part(".choose").onclick = () => picker.click();
    picker.onchange = () => {
      if (picker.files.length) this.set(picker.files[0]);
      picker.value = ""; // or the same file could not be chosen twice
    };
    root.ondragover = (event) => event.preventDefault();
    root.ondrop = (event) => {
      event.preventDefault();
      if (event.dataTransfer.files.length) this.set(event.dataTransfer.files[0]);
    };
    this.#part(".clear").onclick = () => {
      this.set(null);
      this.#part(".choose").focus();
    };
    this.#part(".capture").onclick = () => this.#capture();
    this.#part(".finish").onclick = () => this.#endCapture(true);
    this.#part(".discard").onclick = () => this.#endCapture(false);
    this.#part("audio").onerror = ({ target }) => (target.hidden = true); // the server reads more than browsers play
    onBlobDeleted((key) => key === this.file?.key && this.#blob && saveBlob(key, this.#blob));
    this.#render();
  }

  get capturing() {
    return this.root.dataset.state === "capturing";
  }

  async restore(file) {
    this.#blob = file && (await loadBlob(file.key));
    Object.assign(this, { file, uploaded: Boolean(file) }); // until the server says that it lacks the file
    this.#render();
  }

  // Takes a File, or null to clear the field.
  async set(blob) {
    if (blob?.size > this.maxBytes) {
      return this.#fail(`${blob.name} is too large: the limit is ${formatBytes(this.maxBytes)} a file.`);
    }
    this.#endCapture?.(false);
    this.#upload?.controller.abort();
    if (this.file) {
      deleteBlob(this.file.key);
      call("DELETE", `page/uploads/${this.file.key}`).catch(() => {}); // it expires anyway
    }
    const file = blob && { key: randomKey(), name: blob.name, size: blob.size };
    Object.assign(this, { file, uploaded: false, problem: "" });
    [this.#blob, this.#upload, this.#saved] = [blob, null, true];
    this.#render();
    this.onChange({ replaced: true });
    if (!file) return;
    const saved = await saveBlob(file.key, blob);
    if (this.file === file) this.#saved = saved;
  }

  // Puts the file aside, still stored, in exchange for one that was put aside before.
  exchange({ file = null, blob = null, uploaded = false }) {
    const aside = { file: this.file, blob: this.#blob, uploaded: this.uploaded };
    this.#endCapture?.(false);
    this.#upload?.controller.abort();
    Object.assign(this, { file, uploaded, problem: "" });
    [this.#blob, this.#upload] = [blob, null];
    this.#render();
    return aside;
  }

  // The stored copy comes first: the original may have been changed or moved since it was chosen.
  async read() {
    const readable = (blob) => blob?.slice(0, 1).arrayBuffer().then(Boolean, () => false);
    for (const blob of this.file ? [await loadBlob(this.file.key), this.#blob] : []) {
      if (await readable(blob)) return blob;
    }
    return null;
  }

  // Resolves once the file is `uploaded`, or `problem` says why not. Rejects if the server is unreachable.
  async upload(again) {
    if (again) this.uploaded = false;
    if (!this.file || this.uploaded) return;
    const controller = new AbortController();
    this.#upload ??= { controller, done: this.#send(this.file, controller.signal) };
    await this.#upload.done;
  }

  showNotes(notes) {
    const unsaved = "This browser could not store the file, so a reload may lose it.";
    setNotes(this.#part(".notes"), this.#saved ? notes : [...notes, unsaved]);
  }

  async #send(file, signal) {
    const onProgress = (fraction) => setText(this.#part(".size"), `Uploading: ${Math.floor(100 * fraction)} %`);
    try {
      const blob = await this.read();
      if (!blob) throw new Error(`${file.name} can no longer be read: add it again.`);
      await put(`page/uploads/${file.key}`, blob, { signal, onProgress });
      Object.assign(this, { uploaded: true, problem: "" });
    } catch (error) {
      if (signal.aborted) return;
      if (error instanceof Unreachable) throw error;
      this.problem = error.message;
    } finally {
      if (!signal.aborted) {
        this.#upload = null;
        setText(this.#part(".size"), formatBytes(file.size));
      }
    }
  }

  async #capture() {
    const [panel, button] = [this.#part(".capturing"), this.#part(".capture")];
    let stream;
    try {
      button.disabled = true;
      stream = await openDevice(this.device);
      this.root.dataset.state = "capturing";
      this.problem = "";
      this.onChange();
      this.#part(".finish").focus();
      addEventListener("beforeunload", warnBeforeLeaving);
      const finished = new Promise((done) => (this.#endCapture = done));
      const file = await (this.device === "webcam" ? takePhoto : recordAudio)(stream, panel, finished);
      if (this.capturing) await this.set(file || null); // unless a file was dropped in meanwhile
    } catch (error) {
      this.#fail(error.message);
    } finally {
      removeEventListener("beforeunload", warnBeforeLeaving);
      stream?.getTracks().forEach((track) => track.stop());
      button.disabled = false;
      (this.file ? this.#part(".clear") : button).focus();
    }
  }

  #fail(problem) {
    this.set(null);
    this.problem = problem;
    this.onChange();
  }

  #render() {
    this.root.dataset.state = this.file ? "filled" : "empty";
    setText(this.#part(".name"), this.file?.name ?? "");
    setText(this.#part(".size"), this.file ? formatBytes(this.file.size) : "");
    const audio = this.#part("audio");
    audio.pause();
    URL.revokeObjectURL(audio.src);
    audio.hidden = !this.#blob || this.device !== "microphone";
    if (!audio.hidden) audio.src = URL.createObjectURL(this.#blob);
    this.showNotes([]);
  }

  #part(selector) {
    return this.root.querySelector(selector);
  }
}
