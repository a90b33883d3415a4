// What the form holds: its values and its files. The browser stores them at each change.

import { call, download, post } from "./api.js";
import { byId, sleep } from "./dom.js";
import { FileInput } from "./file_input.js";
import { openSectionOf } from "./problems.js";
import { deleteBlob, deleteOldBlobs, loadValue, saveValue } from "./storage.js";

const UPLOAD_PATIENCE = 1000; // milliseconds for which a preview waits for uploads

const OWN_DEFAULTS = { mode: "animate", speech: "audio", voice: "", second_voice: "" }; // of the values that have no widget
const POINTS = { focus: "", boxes: "" }; // places in the source, which mean nothing in another
const SHAPE = { size: "", output_size: "" };
const FRAMING = { ...POINTS, ...SHAPE }; // these are set on the picture, so their section stays shut
const SPEECH_TABS = { audio: "audio", text: "text", voice: "text", subtitles: "text" }; // the tab that each needs
const DUB_ONLY = ["region", "keep_motion", "color_reference"];
const WHOLE_FRAME_ONLY = ["output_size", "color_reference", "second_audio", "speaking", "split_channels"];

export class Draft {
  #aside = {}; // the other mode's source and its FRAMING: a picture, while a video is being dubbed

  // `widgets` is Gradio's side: see `_connect_widgets` in form.py.
  constructor(widgets, { onChange, onFileChange }) {
    this.defaults = { ...widgets.defaults, ...OWN_DEFAULTS };
    Object.assign(this, { widgets, onChange, onFileChange, roles: widgets.roles, values: { ...this.defaults } });
    const fileChanged = (role, { replaced } = {}) => {
      if (role === "source" && replaced && (this.values.focus || this.values.boxes)) this.set(POINTS);
      this.#save();
      onFileChange();
    };
    this.inputs = this.#byRole((role) => new FileInput(byId(`field-${role}`), (how) => fileChanged(role, how)));
  }

  async restore() {
    const { values, files, aside } = loadValue("form") ?? { values: {}, files: {} };
    this.#aside = aside ?? {};
    await Promise.all(this.roles.map((role) => this.inputs[role].restore(files[role] ?? null)));
    deleteOldBlobs([...Object.values(files), aside?.file].map((file) => file?.key));
    this.#setValues(values);
  }

  // Each mode has its own source and framing. The speech and the other settings are shared.
  switchMode(mode) {
    if (mode === this.values.mode) return;
    const ours = Object.fromEntries(Object.keys(FRAMING).map((name) => [name, this.values[name]]));
    const theirs = this.#aside.points;
    this.#aside = { ...this.inputs.source.exchange(this.#aside), points: ours };
    this.set({ mode, ...FRAMING, ...theirs });
    this.onFileChange();
  }

  // The picture has turned out to be a video, so it replaces the one to dub.
  switchToDubbing() {
    if (this.#aside.file) deleteBlob(this.#aside.file.key);
    this.#aside = {};
    this.set({ mode: "dub", ...SHAPE });
  }

  // Whether a setting or a file counts in this mode. One that does not is hidden, and is not sent.
  applies(name) {
    if (name in SPEECH_TABS) return SPEECH_TABS[name] === this.values.speech;
    if (this.values.mode !== "dub") return !DUB_ONLY.includes(name);
    return this.values.region !== "face" || !WHOLE_FRAME_ONLY.includes(name);
  }

  get isEmpty() {
    const isDefault = (name) => ["mode", "speech"].includes(name) || this.values[name] === this.defaults[name];
    return Object.keys(this.defaults).every(isDefault) && this.roles.every((role) => !this.inputs[role].file);
  }

  update(values) {
    if (Object.entries(values).every(([name, value]) => value === this.values[name])) return;
    const turnsToFace = values.region === "face" && this.values.region !== "face";
    Object.assign(this.values, values);
    if (turnsToFace) this.set(SHAPE); // the video keeps its shape then, and the buttons that undo one are hidden
    this.#save();
  }

  // As `update`, for a value that does not come from its own field.
  set(values) {
    this.update(values);
    this.widgets.setValues({ ...this.values });
  }

  // Fills the form as a job was asked for. As `replace`, it returns a function that undoes that.
  async fillFrom(job) {
    const { values, files } = await call("GET", `page/jobs/${job.id}/form`);
    const fetchFile = async ([role, name]) => [role, new File([await download(job, role)], name)];
    return this.replace(values, Object.fromEntries(await Promise.all(Object.entries(files).map(fetchFile))));
  }

  // Whatever is not given becomes empty. Returns a function that brings back what the form held before.
  async replace(values, files) {
    const [ourMode, theirMode] = [this.values.mode, values.mode ?? this.defaults.mode];
    this.switchMode(theirMode);
    const read = async (role) => [role, await this.inputs[role].read()];
    const [ourValues, ourFiles] = [{ ...this.values }, Object.fromEntries(await Promise.all(this.roles.map(read)))];
    this.#fill(values, files);
    return () => {
      this.switchMode(theirMode);
      this.#fill(ourValues, ourFiles);
      this.switchMode(ourMode);
    };
  }

  get text() {
    return this.values.speech === "text" ? this.values.text : null;
  }

  // What is wrong with the files, as far as only the browser can know.
  problems({ complete }) {
    const problemOf = ({ capturing, device, problem }) =>
      capturing && complete ? `Finish with the ${device} first.` : problem;
    const problems = this.#inputsInUse.map(([role, input]) => [role, problemOf(input)]);
    return Object.fromEntries(problems.filter(([, problem]) => problem));
  }

  // Has the server check the form and, given a `submission` key, queue it. Uploads come first, but a preview goes
  // without those that take long, and is then `partial`. A server that has restarted names the files that it lacks.
  async send({ complete, submission, signal }) {
    for (let missing = [], tries = 0; tries < 3; tries++) {
      const uploads = Promise.all(this.#inputsInUse.map(([role, input]) => input.upload(missing.includes(role))));
      await (submission ? uploads : Promise.race([uploads, sleep(UPLOAD_PATIENCE)]));
      signal?.throwIfAborted();
      const uploaded = this.#inputsInUse.filter(([, input]) => input.uploaded);
      const partial = this.#inputsInUse.some(([, input]) => input.file && !input.uploaded && !input.problem);
      if (partial && submission) continue; // a file was changed meanwhile
      const request = {
        files: Object.fromEntries(uploaded.map(([role, input]) => [role, input.file])),
        text: this.text,
        second_voice: this.values.second_voice,
        settings: this.#changedSettings,
        complete: complete && !partial,
        submission: Object.keys(this.problems({ complete })).length ? null : submission,
      };
      const answer = await post("page/form", request, { signal });
      missing = answer.missing;
      if (!missing.length) return { ...answer, partial, source: request.files.source };
    }
    throw new Error("The form's files did not all reach the server: try again.");
  }

  get #inputsInUse() {
    return Object.entries(this.inputs).filter(([role]) => this.applies(role));
  }

  get #changedSettings() {
    const { mode, speech, text, second_voice, ...settings } = this.values;
    const isSent = ([name, value]) => this.applies(name) && (value !== this.defaults[name] || name === "region");
    return Object.fromEntries(Object.entries(settings).filter(isSent));
  }

  #byRole(get) {
    return Object.fromEntries(this.roles.map((role) => [role, get(role)]));
  }

  #fill(values, files) {
    for (const role of this.roles) this.inputs[role].set(files[role] ?? null);
    this.#setValues(values);
  }

  #setValues(values) {
    for (const [name, initial] of Object.entries(this.defaults)) {
      this.values[name] = values[name] ?? initial;
      if (this.values[name] !== initial && !(name in FRAMING)) openSectionOf(name);
    }
    for (const role of this.roles) if (this.inputs[role].file) openSectionOf(role);
    this.widgets.setValues({ ...this.values });
    this.#save();
  }

  #save() {
    const files = this.#byRole((role) => this.inputs[role].file);
    byId("second-speaker").dataset.inUse = Boolean(files.second_audio);
    const aside = { file: this.#aside.file, points: this.#aside.points };
    byId("unsaved").hidden = saveValue("form", { values: this.values, files, aside }, { shared: true });
    this.onChange();
  }
}
