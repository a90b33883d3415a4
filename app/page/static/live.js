// The Live tab: one session at a time, over /v1/live.

import { byId, once, reveal, setNotes, setText } from "./dom.js";
import { Mp4Player, SAMPLE_RATE } from "./live_players.js";
import { LiveReport } from "./live_report.js";
import { levelOf, openMicrophone } from "./microphone.js";
import { samplePicture } from "./sample.js";
import { loadValue, saveValue } from "./storage.js";
import { voicePicker } from "./voices.js";
import { plainWords } from "./words.js";

const MAX_PICTURE_BYTES = 25e6;
const STOP_PATIENCE = 6000; // milliseconds for which Stop waits for a server that sends nothing
const STATES = { off: "", starting: "Starting", on: "Live", stopping: "Saving the recording" };
const NO_WORKER = "The server cannot start a session now: it is starting, stopping or busy with another. Try again soon.";
const SERVER_STOPPED = 1012;

export class LiveTab {
  #picture = null;
  #session = null; // {socket, player, report, id, heardAt}, each once it is there
  #microphone = null; // a promise of the function that closes it

  // `onRecording` is called with a job to choose in History, and whether to go there.
  constructor({ voices, onRecording }) {
    this.voice = voicePicker(byId("live").querySelector(".voice-picker"), voices);
    // Start and Stop take each other's place, so the second half of a double click is ignored.
    byId("live-start").onclick = ({ detail }) => detail < 2 && this.#start();
    byId("live-stop").onclick = ({ detail }) => detail < 2 && this.#stop();
    byId("live-choose").onclick = () => byId("live-file").click();
    byId("live-file").onchange = ({ target }) => target.files[0] && this.#choose(target.files[0]);
    byId("live-sample").onclick = () =>
      samplePicture().then((file) => this.#choose(file), (error) => showProblem(error.message));
    byId("live").ondragover = (event) => event.preventDefault();
    byId("live").ondrop = (event) => {
      event.preventDefault();
      if (!this.#session && event.dataTransfer.files.length) this.#choose(event.dataTransfer.files[0]);
    };
    byId("live-microphone").onclick = () => (this.#microphone ? this.#mute() : this.#listen());
    byId("live-interrupt").onclick = () => this.#interrupt();
    byId("live-form").onsubmit = (event) => {
      event.preventDefault();
      this.#say(byId("live-text").value.trim());
    };
    byId("live-recording").onclick = ({ target }) => onRecording(target.dataset.id, { show: true });
    setInterval(() => this.#tick(), 100);
    showState("off");

    const interrupted = loadValue("session");
    if (interrupted) {
      showEnd(interrupted, "The session ended when the page was reloaded.");
      onRecording(interrupted, { show: false });
    }
  }

  #choose(file) {
    const image = byId("live-picture");
    URL.revokeObjectURL(image.src);
    [this.#picture, image.src] = [file, URL.createObjectURL(file)];
    image.onload = image.onerror = ({ type }) => (image.hidden = type === "error"); // the server reads more formats
    byId("live-player").hidden = byId("live-waiting").hidden = true;
    setText(byId("live-name"), file.name);
    showProblem("");
  }

  async #start() {
    if (!this.#picture) return showProblem("Choose a picture first.");
    if (this.#picture.size > MAX_PICTURE_BYTES) return showProblem("The picture is too large: the limit is 25 MB.");
    const session = (this.#session = {});
    const fail = (message) => this.#session === session && this.#close(message);
    const cannotPlay = () => fail("The browser could not play the video. Press Start to try again.");
    showState("starting");
    showProblem("");
    showEnd(null, "");
    setText(byId("live-delay"), "–");
    byId("live-player").hidden = true;
    let image;
    try {
      image = await base64(this.#picture);
      session.player = this.#session === session && new Mp4Player(byId("live-player"), cannotPlay);
    } catch (error) {
      return fail(error.message);
    }
    if (this.#session !== session) return;

    const settings = { prompt: byId("live-prompt").value.trim(), voice: this.voice.value };
    const socket = (session.socket = new WebSocket(new URL("v1/live", location).href.replace(/^http/, "ws")));
    socket.binaryType = "arraybuffer";
    socket.onopen = () => this.#send("start", { image, settings, sample_rate: SAMPLE_RATE });
    socket.onmessage = ({ data }) => {
      session.heardAt = Date.now();
      if (data instanceof ArrayBuffer) session.player.append(data);
      else this.#receive(JSON.parse(data), session);
    };
    socket.onclose = ({ code }) => {
      const cause = code === SERVER_STOPPED ? "The server has stopped." : "The connection to the server was lost.";
      this.#close(code === 1000 ? "" : cause);
    };
  }

  #receive(message, session) {
    switch (message.type) {
      case "ready":
        Object.assign(session, { id: message.id, report: new LiveReport(session.player, message.window_seconds) });
        saveValue("session", message.id);
        setNotes(byId("live-notes"), message.notes.map(plainWords));
        return showState("on");
      case "window":
        return session.report.addWindow(message);
      case "error":
        return showProblem(message.code === "no_worker" ? NO_WORKER : plainWords(message.message));
      case "ended":
        session.id = message.id;
    }
  }

  #tick() {
    const { state } = byId("live").dataset;
    if (state === "on") this.#session.report.update();
    if (state === "stopping" && Date.now() - this.#session.heardAt > STOP_PATIENCE) {
      this.#close("The server does not answer. What it recorded will be in History when it is back.");
    }
  }

  #listen() {
    let begun = false;
    const send = (samples) => {
      if (this.#microphone !== opening) return;
      if (!begun) this.#session.report.addUtterance();
      begun = true;
      byId("live-level").value = Math.max(levelOf(samples), byId("live-level").value - 0.05);
      this.#session.socket.send(samples);
    };
    showProblem("");
    byId("live-microphone").ariaPressed = true;
    const opening = (this.#microphone = openMicrophone(SAMPLE_RATE, send).catch((error) => {
      showProblem(error.message);
      this.#mute();
    }));
  }

  #mute() {
    if (!this.#microphone) return;
    this.#microphone.then((close) => close?.());
    this.#microphone = null;
    this.#send("flush");
    byId("live-microphone").ariaPressed = false;
    byId("live-level").value = 0;
  }

  #say(text) {
    if (!text) return;
    this.#mute(); // or its sound would queue behind the text, and stay that late
    this.#session.report.addUtterance(text);
    this.#send("text", { text: text.toWellFormed() });
    byId("live-text").value = "";
    showProblem("");
  }

  #interrupt() {
    const wasListening = this.#microphone;
    this.#mute(); // what it hears next is another utterance
    this.#send("interrupt");
    this.#session.report.interrupt();
    if (wasListening) this.#listen();
  }

  #stop() {
    const { state } = byId("live").dataset;
    if (state === "starting") this.#close("");
    if (state !== "on") return;
    this.#mute();
    this.#send("interrupt");
    this.#send("end");
    this.#session.heardAt = Date.now();
    showState("stopping");
  }

  #close(problem) {
    this.#mute();
    const { socket, player, report, id } = this.#session;
    if (socket) Object.assign(socket, { onopen: null, onmessage: null, onclose: null }).close();
    player?.close();
    report?.finish();
    this.#session = null;
    showState("off");
    showEnd(id, id ? "The session has ended." : "");
    if (problem) showProblem(problem);
  }

  #send(type, fields) {
    const socket = this.#session?.socket;
    if (socket?.readyState === WebSocket.OPEN) socket.send(JSON.stringify({ type, ...fields }));
  }
}

function showState(state) {
  const hadFocus = byId("live").contains(document.activeElement);
  byId("live").dataset.state = state;
  byId("mode-live").dataset.on = state !== "off";
  setText(byId("live-state"), STATES[state]);
  byId("live-start").hidden = byId("live-setup").hidden = state !== "off";
  byId("live-stop").hidden = byId("live-talk").hidden = state === "off";
  byId("live-stop").ariaBusy = state === "stopping"; // not disabled, which would drop the focus
  byId("live-talk").disabled = state !== "on";
  if (hadFocus) byId(state === "off" ? "live-start" : "live-stop").focus({ preventScroll: true });
}

function showEnd(recording, words) {
  saveValue("session", null);
  setText(byId("live-ended"), words);
  byId("live-recording").dataset.id = recording ?? "";
  byId("live-recording").hidden = !recording;
}

function showProblem(message) {
  setText(byId("live-problem"), message);
  if (message) reveal(byId("live-problem"));
}

async function base64(file) {
  const reader = new FileReader();
  reader.readAsDataURL(file);
  await once(reader, "loadend");
  if (reader.error) throw new Error("The picture's file cannot be read: choose it again.");
  return reader.result.slice(reader.result.indexOf(",") + 1);
}
