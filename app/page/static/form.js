// The form: it is saved at each change, previewed as it is filled, and submitted once.

import { Unreachable, download, call, post, randomKey } from "./api.js";
import { showCrop } from "./crop.js";
import { byId, formatDuration, setNotes, setText, sleep } from "./dom.js";
import { FileInput } from "./file_input.js";
import { goToFirstProblem, openSectionOf, showProblems } from "./problems.js";
import { deleteOldBlobs, loadValue, saveValue } from "./storage.js";

const ROLES = ["source", "audio", "second_audio"];
const TYPING_PAUSE = 150; // milliseconds
const DOUBLE_CLICK = 800; // milliseconds for which Generate stays busy, however soon the server answers
const UPLOAD_PATIENCE = 1000; // milliseconds for which a preview waits for uploads
const RETRY = 2000; // milliseconds between previews that got no answer

export class Form {
  #preview = { timer: null, controller: null };
  #lastAnswer = { problems: {}, notes: {} };
  #unanswered = null; // a submission that may have arrived: {request, id}
  #submitted = null; // {id, text} of the last job
  #unspeakable = null; // {text, message}, from a job that failed on its text
  #demandComplete = false; // after Generate, an empty field is a problem too

  // `widgets` is Gradio's side: see `_connect_widgets` in form.py.
  constructor(widgets, onSubmitted) {
    Object.assign(this, { widgets, onSubmitted, values: { ...widgets.defaults } });
    const changed = () => (this.#changed(), this.restartPreview());
    this.files = Object.fromEntries(ROLES.map((role) => [role, new FileInput(byId(`field-${role}`), changed)]));
  }

  async start() {
    const draft = loadValue("form") ?? { values: {}, files: {} };
    await Promise.all(ROLES.map((role) => this.files[role].restore(draft.files[role] ?? null)));
    deleteOldBlobs(Object.values(draft.files).map((file) => file?.key));
    this.#setValues(draft.values);
    this.widgets.onChange = (values) => (Object.assign(this.values, values), this.#changed());
    this.widgets.onGenerate = (values) => (Object.assign(this.values, values), this.#submit());
    document.addEventListener("paste", ({ clipboardData: { files, types } }) => {
      if (files[0]?.type.startsWith("image/") && !types.includes("text/plain")) this.files.source.set(files[0]);
    });
    byId("form").dataset.ready = "";
  }

  // Fills the form as a job was asked for. Returns a function that brings back what it held before.
  async fillFrom(job) {
    const { values, files } = await call("GET", `page/jobs/${job.id}/form`);
    const contents = await this.#contents(async (role) => [
      files[role] ? await download(`v1/videos/${job.id}/content?variant=${role}`) : null,
      files[role],
    ]);
    const before = await this.#contents(async (role) => {
      const blob = await this.files[role].readableBlob();
      return [blob, this.files[role].file?.name];
    });
    const valuesBefore = { ...this.values };
    this.#fill(values, contents);
    return () => this.#fill(valuesBefore, before);
  }

  // A text is spoken as part of its job, so some faults in it show only there.
  noticeFailures(jobs) {
    const error = jobs.find((job) => job.id === this.#submitted?.id)?.error;
    if (error?.param !== "text") return;
    this.#unspeakable = { text: this.#submitted.text, message: error.message };
    this.#submitted = null;
    this.#show(this.#lastAnswer);
  }

  // Gives up the preview under way, whose files or server are no longer the same.
  restartPreview() {
    this.#cancelPreview();
    this.#schedulePreview();
  }

  #schedulePreview(delay = TYPING_PAUSE) {
    clearTimeout(this.#preview.timer);
    this.#preview.timer = setTimeout(async () => {
      // One at a time: each would hold a thread of the server while a long recording is read.
      if (this.#preview.controller || byId("generate").ariaBusy === "true") return this.#schedulePreview();
      const controller = (this.#preview.controller = new AbortController());
      const { signal } = controller;
      try {
        const extras = (_, partial) => ({ complete: this.#demandComplete && !partial });
        const answer = await this.#send(extras, { signal, patience: UPLOAD_PATIENCE });
        if (signal.aborted) return;
        this.#show(answer);
        if (answer.partial) this.#schedulePreview();
      } catch (error) {
        if (signal.aborted) return;
        this.#showFailure(error, "Your form is kept, and will be checked when it is back.");
        if (error instanceof Unreachable) this.#schedulePreview(RETRY);
      } finally {
        if (this.#preview.controller === controller) this.#preview.controller = null;
      }
    }, delay);
  }

  #cancelPreview() {
    clearTimeout(this.#preview.timer);
    this.#preview.controller?.abort();
    this.#preview.controller = null;
  }

  async #contents(read) {
    return Object.fromEntries(await Promise.all(ROLES.map(async (role) => [role, await read(role)])));
  }

  #fill(values, contents) {
    for (const role of ROLES) this.files[role].set(...contents[role]);
    this.#setValues(values);
  }

  #setValues(values) {
    for (const [name, initial] of Object.entries(this.widgets.defaults)) {
      this.values[name] = values[name] ?? initial;
      if (this.values[name] !== initial && byId(`field-${name}`)) openSectionOf(byId(`field-${name}`));
    }
    if (this.files.second_audio.file) openSectionOf(this.files.second_audio.root);
    this.widgets.setValues({ ...this.values });
    this.#changed();
  }

  #changed() {
    const files = Object.fromEntries(ROLES.map((role) => [role, this.files[role].file]));
    byId("second-speaker").dataset.inUse = Boolean(files.second_audio);
    byId("unsaved").hidden = saveValue("form", { values: this.values, files }, { shared: true });
    if (files.source?.key !== this.#lastAnswer.sourceKey) showCrop((this.#lastAnswer.crop = null));
    this.#schedulePreview();
  }

  get #rolesInUse() {
    return ROLES.filter((role) => role !== "audio" || this.values.speech === "audio");
  }

  #request() {
    const { speech, text, ...settings } = this.values;
    const roles = this.#rolesInUse.filter((role) => this.files[role].file && !this.files[role].problem);
    return {
      files: Object.fromEntries(roles.map((role) => [role, this.files[role].file])),
      text: speech === "text" ? text : null,
      settings: Object.fromEntries(
        Object.entries(settings).filter(([name, value]) => value !== this.widgets.defaults[name]),
      ),
    };
  }

  // Uploads first. A server that has restarted names the files that it lacks, and gets them again.
  // After `patience` milliseconds, the form goes without the files that are still on their way, and is `partial`.
  async #send(extras, { signal, patience } = {}) {
    for (let lacking = [], tries = 0; tries < 3; tries++) {
      const uploads = this.#rolesInUse.map((role) =>
        this.files[role].ensureUploaded({ again: lacking.includes(role) }),
      );
      await Promise.race([Promise.all(uploads), ...(patience ? [sleep(patience)] : [])]);
      signal?.throwIfAborted();
      const request = this.#request();
      const late = patience ? this.#rolesInUse.filter((role) => this.files[role].uploading) : [];
      for (const role of late) delete request.files[role];
      const partial = late.length > 0;
      const answer = await post("page/form", { ...request, ...extras(request, partial) }, signal);
      lacking = answer.lacking;
      if (!lacking.length) return { ...answer, partial, sourceKey: request.files.source?.key };
    }
    throw new Error("The server keeps losing the form's files: check its disk.");
  }

  // What only the browser knows.
  #localProblems() {
    const problems = {};
    for (const role of this.#rolesInUse) {
      const { capturing, problem, device } = this.files[role];
      if (problem) problems[role] = problem;
      if (capturing && this.#demandComplete) problems[role] = `Finish with the ${device} first.`;
    }
    return problems;
  }

  async #submit() {
    const button = byId("generate");
    if (button.ariaBusy === "true") return;
    button.ariaBusy = "true";
    this.#cancelPreview();
    [this.#demandComplete, this.#unspeakable] = [true, null];
    const pause = sleep(DOUBLE_CLICK);
    let answer;
    try {
      answer = await this.#send((request) => {
        // The same form after a lost answer keeps its id, so the server queues it only once.
        if (this.#unanswered?.request !== JSON.stringify(request)) {
          this.#unanswered = { request: JSON.stringify(request), id: randomKey() };
        }
        const incomplete = Object.keys(this.#localProblems()).length > 0;
        return { complete: true, submission: incomplete ? null : this.#unanswered.id };
      });
      this.#unanswered = null;
    } catch (error) {
      this.#showFailure(error, "Your form is kept: press Generate again when it is back.");
    }
    await pause; // nothing moves under the second half of a double click
    button.ariaBusy = "false";
    if (!answer) return;
    this.#demandComplete = !answer.job;
    this.#show(answer);
    if (!answer.job) return goToFirstProblem();
    this.#submitted = { id: answer.job, text: this.values.text };
    this.onSubmitted(answer.job);
  }

  #showFailure(error, advice) {
    const message = error instanceof Unreachable ? `${error.message} ${advice}` : error.message;
    showProblems({ ...this.#lastAnswer.problems, ...this.#localProblems(), form: message }, this.widgets.labels);
    setText(byId("estimate"), "");
  }

  #show(answer) {
    this.#lastAnswer = answer;
    const problems = { ...answer.problems, ...this.#localProblems() };
    if (this.#unspeakable?.text === this.#request().text) problems.text = this.#unspeakable.message;
    showProblems(problems, this.widgets.labels);
    showCrop(answer.crop);
    for (const role of ROLES) this.files[role].showNotes(answer.notes[role] ?? []);
    setNotes(byId("form-notes"), answer.notes.form ?? []);
    setText(
      byId("estimate"),
      answer.video && !answer.partial && !Object.keys(problems).length ? describe(answer.video) : "",
    );
  }
}

function describe({ seconds, estimated, size, run_seconds }) {
  const made = run_seconds ? `, made in about ${formatDuration(run_seconds)}` : "";
  return `${estimated ? "About " : ""}${seconds.toFixed(1)} s of video at ${size}${made}.`;
}
