// The Live tab: one session at a time, over /v1/live.

import { byId, once, setNotes, setText } from "./dom.js";
import { LivePlayer, Meter, SAMPLE_RATE, openMicrophone } from "./live_media.js";

const MAX_PICTURE_BYTES = 25e6;
const STATES = { off: "", starting: "Waiting for a worker", on: "Live", stopping: "Saving the recording" };

export class LiveTab {
  #picture = null;
  #socket = null;
  #player = null;
  #meter = null;
  #microphone = null; // a promise of the function that closes it

  constructor({ onRecording }) {
    byId("mode-video").onclick = () => showMode("video");
    byId("mode-live").onclick = () => showMode("live");
    byId("live-choose").onclick = () => byId("live-file").click();
    byId("live-file").onchange = ({ target }) => target.files[0] && this.#choose(target.files[0]);
    byId("live-start").onclick = () => this.#start().catch((error) => this.#fail(error.message));
    byId("live-stop").onclick = () => this.#stop();
    byId("live-microphone").onclick = () => (this.#microphone ? this.#mute() : this.#listen());
    byId("live-interrupt").onclick = () => this.#interrupt();
    byId("live-form").onsubmit = (event) => {
      event.preventDefault();
      this.#say(byId("live-text").value.trim());
    };
    byId("live-recording").onclick = ({ target }) => {
      showMode("video");
      onRecording(target.dataset.id);
    };
    showState("off");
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
    if (!this.#picture) throw new Error("Choose a picture first.");
    if (this.#picture.size > MAX_PICTURE_BYTES) throw new Error("The picture is too large: the limit is 25 MB.");
    showState("starting");
    showProblem("");
    for (const id of ["live-delay", "live-rate"]) setText(byId(id), "–");
    byId("live-player").hidden = byId("live-recording").hidden = true;
    this.#player = new LivePlayer(byId("live-player"));
    const settings = { prompt: byId("live-prompt").value.trim() };
    const start = { image: await base64(this.#picture), sample_rate: SAMPLE_RATE, settings };
    const socket = (this.#socket = new WebSocket(new URL("v1/live", location).href.replace(/^http/, "ws")));
    socket.binaryType = "arraybuffer";
    socket.onopen = () => this.#send("start", start);
    socket.onmessage = ({ data }) => this.#receive(data).catch((error) => this.#fail(error.message));
    socket.onclose = ({ code }) => (code === 1000 ? this.#close() : this.#fail("The connection to the server was lost."));
  }

  async #receive(data) {
    if (data instanceof ArrayBuffer) return this.#player.append(data);
    const message = JSON.parse(data);
    switch (message.type) {
      case "ready":
        this.#meter = new Meter(message);
        setNotes(byId("live-notes"), message.notes);
        return showState("on");
      case "window":
        return this.#showWindow(message);
      case "error":
        return showProblem(message.message);
      case "ended":
        byId("live-recording").dataset.id = message.id;
        byId("live-recording").hidden = !message.id;
        return this.#player.end();
    }
  }

  async #showWindow(message) {
    const shownIn = await this.#player.follow(message.index * this.#meter.windowSeconds);
    const { rate, delay } = this.#meter.measure(message, shownIn);
    byId("live-player").hidden = false;
    if (rate) setText(byId("live-rate"), `${rate.toFixed(1)} fps`);
    if (delay) setText(byId("live-delay"), `${delay.toFixed(1)} s`);
  }

  #listen() {
    let begun = false;
    const send = (piece) => {
      if (this.#microphone !== opening) return;
      if (!begun) this.#meter.startUtterance({ flowing: true });
      begun = true;
      this.#socket.send(piece);
    };
    showProblem("");
    byId("live-microphone").ariaPressed = true;
    const opening = (this.#microphone = openMicrophone(send).catch((error) => {
      showProblem(error.message);
      this.#mute();
    }));
  }

  #mute() {
    if (!this.#microphone) return;
    this.#microphone.then((close) => close?.());
    this.#microphone = null;
    this.#meter.endUtterance();
    this.#send("flush");
    byId("live-microphone").ariaPressed = false;
  }

  #say(text) {
    if (!text) return;
    this.#mute(); // or its sound would queue behind the text, and stay that late
    this.#meter.startUtterance({ flowing: false });
    this.#send("text", { text: text.toWellFormed() });
    byId("live-text").value = "";
    showProblem("");
  }

  #interrupt() {
    this.#meter.endUtterance();
    this.#send("interrupt");
  }

  #stop() {
    if (byId("live").dataset.state === "starting") return this.#close();
    this.#mute();
    this.#interrupt();
    this.#send("end");
    showState("stopping");
  }

  #fail(message) {
    showProblem(message);
    this.#close();
  }

  #close() {
    this.#mute();
    if (this.#socket) Object.assign(this.#socket, { onmessage: null, onclose: null }).close();
    this.#socket = null;
    showState("off");
  }

  #send(type, fields) {
    if (this.#socket?.readyState === WebSocket.OPEN) this.#socket.send(JSON.stringify({ type, ...fields }));
  }
}

function showMode(mode) {
  for (const each of ["video", "live"]) byId(`mode-${each}`).ariaSelected = each === mode;
  byId("columns").hidden = mode === "live";
  byId("live").hidden = mode !== "live";
  if (mode === "live") byId("player").pause();
}

function showState(state) {
  const hadFocus = byId("live").contains(document.activeElement);
  byId("live").dataset.state = state;
  byId("mode-live").dataset.on = state !== "off";
  setText(byId("live-state"), STATES[state]);
  byId("live-start").hidden = byId("live-choose").disabled = byId("live-prompt").disabled = state !== "off";
  byId("live-stop").hidden = state === "off";
  byId("live-stop").disabled = state === "stopping";
  for (const name of ["microphone", "interrupt", "text", "say"]) byId(`live-${name}`).disabled = state !== "on";
  if (hadFocus) byId(state === "off" ? "live-start" : "live-stop").focus({ preventScroll: true });
}

const showProblem = (message) => setText(byId("live-problem"), message);

async function base64(file) {
  const reader = new FileReader();
  reader.readAsDataURL(file);
  await once(reader, "loadend");
  if (reader.error) throw new Error("The picture's file cannot be read: choose it again.");
  return reader.result.slice(reader.result.indexOf(",") + 1);
}
