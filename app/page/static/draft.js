// What the form holds: its values and its files. The browser stores them at each change.

import { call, download, post } from "./api.js";
import { byId, sleep } from "./dom.js";
import { FileInput } from "./file_input.js";
import { openSectionOf } from "./problems.js";
import { deleteOldBlobs, loadValue, saveValue } from "./storage.js";

const UPLOAD_PATIENCE = 1000; // milliseconds for which a preview waits for uploads

export class Draft {
  // `widgets` is Gradio's side: see `_connect_widgets` in form.py.
  constructor(widgets, { onChange, onFileChange }) {
    Object.assign(this, { widgets, onChange, roles: widgets.roles, values: { ...widgets.defaults } });
    const fileChanged = () => {
      this.#save();
      onFileChange();
    };
    this.inputs = this.#byRole((role) => new FileInput(byId(`field-${role}`), fileChanged));
  }

  async restore() {
    const { values, files } = loadValue("form") ?? { values: {}, files: {} };
    await Promise.all(this.roles.map((role) => this.inputs[role].restore(files[role] ?? null)));
    deleteOldBlobs(Object.values(files).map((file) => file?.key));
    this.#setValues(values);
  }

  update(values) {
    if (Object.entries(values).every(([name, value]) => value === this.values[name])) return;
    Object.assign(this.values, values);
    this.#save();
  }

  // As `update`, for a value that does not come from its own field.
  set(values) {
    this.update(values);
    this.widgets.setValues({ ...this.values });
  }

  // Fills the form as a job was asked for. Returns a function that brings back what it held before.
  async fillFrom(job) {
    const { values, files } = await call("GET", `page/jobs/${job.id}/form`);
    const fetchFile = async (role) => new File([await download(job, role)], files[role]);
    const theirs = await Promise.all(this.roles.map((role) => (files[role] ? fetchFile(role) : null)));
    const ours = await Promise.all(this.roles.map((role) => this.inputs[role].read()));
    const ourValues = { ...this.values };
    this.#fill(values, theirs);
    return () => this.#fill(ourValues, ours);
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
    return Object.entries(this.inputs).filter(([role]) => role !== "audio" || this.values.speech === "audio");
  }

  get #changedSettings() {
    const { speech, text, ...settings } = this.values;
    if (speech !== "text") delete settings.voice; // its field is in that tab
    const changed = Object.entries(settings).filter(([name, value]) => value !== this.widgets.defaults[name]);
    return Object.fromEntries(changed);
  }

  #byRole(get) {
    return Object.fromEntries(this.roles.map((role) => [role, get(role)]));
  }

  #fill(values, files) {
    this.roles.forEach((role, index) => this.inputs[role].set(files[index]));
    this.#setValues(values);
  }

  #setValues(values) {
    for (const [name, initial] of Object.entries(this.widgets.defaults)) {
      this.values[name] = values[name] ?? initial;
      if (this.values[name] !== initial) openSectionOf(name);
    }
    for (const role of this.roles) if (this.inputs[role].file) openSectionOf(role);
    this.widgets.setValues({ ...this.values });
    this.#save();
  }

  #save() {
    const files = this.#byRole((role) => this.inputs[role].file);
    byId("second-speaker").dataset.inUse = Boolean(files.second_audio);
    byId("unsaved").hidden = saveValue("form", { values: this.values, files }, { shared: true });
    this.onChange();
  }
}
