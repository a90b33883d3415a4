// Previews the form as it is filled, submits it once, and shows what the server says of it.

import { Unreachable, randomKey } from "./api.js";
import { CropEditor } from "./crop.js";
import { byId, formatDuration, reveal, setNotes, setText, sleep } from "./dom.js";
import { Draft } from "./draft.js";
import { isLiveShown, showMode } from "./modes.js";
import { goToFirstProblem, openSectionOf, showProblems, withLabels } from "./problems.js";
import { SAMPLE_TEXT, samplePicture } from "./sample.js";
import { ShapeButtons } from "./shapes.js";
import { showShots } from "./shots.js";
import { SpeechControls } from "./speech.js";
import { plainWords } from "./words.js";

const TYPING_PAUSE = 150; // milliseconds
const DOUBLE_CLICK = 800; // milliseconds for which Generate stays busy, however soon the server answers
const RETRY = 2000; // milliseconds between previews that got no answer

const WORDS = {
  animate: { source: "Picture", reading: "Reading the picture", submit: "Generate" },
  dub: { source: "Video", reading: "Reading the video, and looking for shots and faces", submit: "Dub the video" },
};

export class Form {
  #timer = null;
  #previewing = null; // an AbortController
  #answer = { problems: {}, notes: {} };
  #complete = false; // after Generate, an empty field is a problem too
  #submission = null; // a key that outlasts a lost answer, so that the server queues the same form only once
  #lastJob = null; // {id, speech, problems}

  constructor(widgets, onSubmitted) {
    Object.assign(this, { widgets, onSubmitted });
    this.draft = new Draft(widgets, { onChange: () => this.#changed(), onFileChange: () => this.restartPreview() });
    this.crop = new CropEditor(this.draft);
    this.shapes = new ShapeButtons(this.draft);
    this.speech = new SpeechControls(this.draft);
  }

  async start() {
    const { draft, widgets } = this;
    await draft.restore();
    widgets.onChange = (values) => draft.update(values);
    widgets.onGenerate = (values) => {
      draft.update(values);
      this.#submit();
    };
    byId("sample").onclick = () => this.#trySample().catch((error) => this.#showFailure(error));
    byId("clear-form").onclick = async () => {
      this.#complete = false;
      this.#offerUndo("The form was cleared.", await draft.replace({ mode: draft.values.mode }, {}));
    };
    this.speech.showDialogue(false);
    document.addEventListener("paste", ({ clipboardData: { files, types } }) => {
      if (isLiveShown()) return;
      const kind = draft.values.mode === "dub" ? "video/" : "image/";
      if (files[0]?.type.startsWith(kind) && !types.includes("text/plain")) draft.inputs.source.set(files[0]);
    });
  }

  async fillFrom(job) {
    this.#offerUndo("The form has that video's files, text and settings.", await this.draft.fillFrom(job));
  }

  // A text is spoken as part of its job, so some faults in it, or in what depends on its length, show only there.
  noticeFailures(jobs) {
    const error = jobs.find((job) => job.id === this.#lastJob?.id)?.error;
    if (!["text", "prompt_at"].includes(error?.param) || this.#lastJob.problems) return;
    this.#lastJob.problems = { [error.param]: error.message };
    openSectionOf(error.param);
    this.#show(this.#answer);
  }

  // Gives up the preview under way, whose files or server are no longer the same.
  restartPreview() {
    this.#previewing?.abort();
    this.#schedulePreview();
  }

  #changed() {
    this.#submission = null;
    if (this.draft.inputs.source.file !== this.#answer.source) this.crop.show((this.#answer.crop = null));
    this.#showValues();
    this.#schedulePreview();
  }

  // What follows from the form's values alone.
  #showValues() {
    const { draft } = this;
    const { mode } = draft.values;
    if (!isLiveShown()) showMode(mode);
    byId("form").dataset.mode = mode;
    for (const field of byId("form").querySelectorAll("[id^=field-]")) field.hidden = !draft.applies(field.id.slice(6));
    byId("second-speaker").hidden = !draft.applies("second_audio");
    byId("shapes").hidden = !draft.applies("output_size");
    byId("sample").hidden = mode === "dub" || !draft.isEmpty;
    byId("clear-form").hidden = draft.isEmpty;
    setText(byId("source-title"), WORDS[mode].source);
    setText(byId("reading"), WORDS[mode].reading);
    setText(byId("generate"), WORDS[mode].submit);
    byId("field-source").querySelector(".file-input").ariaLabel = this.widgets.labels.source = WORDS[mode].source;
    this.shapes.showValues();
    this.speech.showValues();
  }

  async #trySample() {
    await this.draft.replace({ speech: "text", text: SAMPLE_TEXT }, { source: await samplePicture() });
    byId("generate").focus({ preventScroll: true });
    await this.#submit();
  }

  #offerUndo(words, undo) {
    const [banner, origin] = [byId("reused"), document.activeElement];
    setText(banner.querySelector("span"), words);
    banner.hidden = false;
    banner.focus({ preventScroll: true });
    reveal(banner);
    banner.querySelector("button").onclick = () => {
      undo();
      banner.hidden = true;
      (origin.id === "reuse" ? origin : byId("clear-form")).focus({ preventScroll: true });
    };
  }

  #schedulePreview(delay = TYPING_PAUSE) {
    clearTimeout(this.#timer);
    this.#timer = setTimeout(() => this.#preview(), delay);
  }

  async #preview() {
    // One at a time: each would hold a thread of the server while a long recording is read.
    if (this.#previewing || byId("generate").ariaBusy === "true") return this.#schedulePreview();
    const { signal } = (this.#previewing = new AbortController());
    try {
      const answer = await this.draft.send({ complete: this.#complete, signal });
      this.#show(answer);
      if (this.#isMisplacedVideo(answer)) this.draft.switchToDubbing();
      if (answer.partial) this.#schedulePreview();
    } catch (error) {
      if (signal.aborted) return;
      this.#showFailure(error, "Your form is kept, and will be checked when it is back.");
      if (error instanceof Unreachable) this.#schedulePreview(RETRY);
    } finally {
      this.#previewing = null;
    }
  }

  async #submit() {
    const button = byId("generate");
    if (button.ariaBusy === "true") return;
    button.ariaBusy = "true";
    clearTimeout(this.#timer);
    this.#previewing?.abort();
    [this.#complete, this.#lastJob] = [true, null];
    const speech = this.#speech;
    const [{ value: answer, reason }] = await Promise.allSettled([
      this.draft.send({ complete: true, submission: (this.#submission ??= randomKey()) }),
      sleep(DOUBLE_CLICK), // nothing moves under the second half of a double click
    ]);
    button.ariaBusy = "false";
    if (!answer) return this.#showFailure(reason, "Your form is kept: press Generate again when it is back.");
    [this.#complete, this.#submission] = [!answer.job, null];
    this.#show(answer);
    if (!answer.job) return goToFirstProblem();
    this.#lastJob = { id: answer.job, speech };
    byId("reused").hidden = true;
    this.onSubmitted(answer.job);
  }

  #isMisplacedVideo({ crop, source }) {
    return crop?.still === false && this.draft.values.mode === "animate" && source === this.draft.inputs.source.file;
  }

  // The text to speak, and whatever it has to fit: a dub of a face keeps its video's length.
  get #speech() {
    const { text, values, inputs } = this.draft;
    const keptVideo = values.mode === "dub" && values.region === "face" && inputs.source.file?.key;
    return JSON.stringify([text, values.voice, values.prompt_at, keptVideo]);
  }

  get #problems() {
    const ofLastJob = this.#lastJob?.speech === this.#speech ? this.#lastJob.problems : {};
    const fromServer = withLabels({ ...this.#answer.problems, ...ofLastJob }, this.widgets);
    // These are set on the picture, so that is where they are explained, unless someone is typing them.
    for (const name of ["boxes", "focus"].filter((each) => fromServer[each] && !byId(`field-${each}`).offsetParent)) {
      fromServer.source ??= fromServer[name];
      delete fromServer[name];
    }
    if (fromServer.source && !this.draft.inputs.source.file) {
      fromServer.source = this.draft.values.mode === "dub" ? "Add the video to dub." : "Add a picture of a face.";
    }
    return { ...fromServer, ...this.draft.problems({ complete: this.#complete }) };
  }

  #show(answer) {
    this.#answer = answer;
    const problems = this.#problems;
    showProblems(problems, this.widgets.labels);
    this.crop.show(answer.crop);
    showShots(answer.shots);
    showPresetTimes(answer.video);
    this.shapes.videoSize = answer.crop?.size;
    this.speech.showDialogue(answer.dialogue);
    const { focus, boxes = [], ...notes } = answer.notes; // the picture shows where the focus is
    notes.source = [...(notes.source ?? []), ...boxes];
    for (const [role, input] of Object.entries(this.draft.inputs)) input.showNotes((notes[role] ?? []).map(plainWords));
    const others = Object.entries(notes).flatMap(([name, texts]) => (name in this.draft.inputs ? [] : texts));
    setNotes(byId("form-notes"), others.map(plainWords));
    const ready = answer.video && !answer.partial && !Object.keys(problems).length;
    setText(byId("estimate"), ready ? describe(answer.video) : "");
  }

  #showFailure(error, advice) {
    const message = error instanceof Unreachable ? `${error.message} ${advice}` : error.message;
    showProblems({ ...this.#problems, form: message }, this.widgets.labels);
    setText(byId("estimate"), "");
  }
}

function showPresetTimes(video) {
  for (const input of byId("field-preset").querySelectorAll("input")) {
    const seconds = video?.preset_seconds[input.value];
    input.closest("label").dataset.time = seconds ? formatDuration(video.takes * seconds) : "";
  }
}

function describe({ seconds, estimated, size, takes, run_seconds }) {
  const made = run_seconds ? `, made in about ${formatDuration(takes * run_seconds)}` : "";
  const video = `${seconds.toFixed(1)} s of video at ${size}${takes > 1 ? `, in ${takes} takes` : ""}`;
  return `${estimated ? "About " : ""}${video}${made}.`;
}
