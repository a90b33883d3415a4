// The Live tab: one session at a time, over /v1/live.

import { call, randomKey, videoUrl } from "./api.js";
import { byId, element, formatDuration, onEnter, once, pauseSound, reveal, setNotes, setText } from "./dom.js";
import { FramePlayer, Mp4Player, SAMPLE_RATE, canPlayFrames } from "./live_players.js";
import { LiveReport } from "./live_report.js";
import { LiveSetup } from "./live_setup.js";
import { PauseMeter, levelOf } from "./loudness.js";
import { openMicrophone } from "./microphone.js";
import { loadValue, saveValue } from "./storage.js";
import { NOT_READY, plainWords } from "./words.js";

const STOP_PATIENCE = 6000; // milliseconds for which Stop waits for a server that sends nothing
const MAX_WAITING = 3; // seconds of the microphone's sound at the server, past which its pauses are shortened
const SHORTEST_PAUSE = 0.2; // seconds, so that words keep their soft ends and stay apart
const STATES = { off: "", starting: "Starting", on: "Live", stopping: "Saving the recording" };
const SERVER_STOPPED = 1012;
const MORE_DELAY = isSecureContext
  ? "This browser cannot play video frame by frame, so a session has more delay here."
  : "On plain HTTP a session has more delay, and no microphone. Open the page over HTTPS or through an SSH tunnel.";

export class LiveTab {
  #session = null; // {socket, player, report, id, heardAt, endsAt, interrupts, secondsSent}, each once it is there
  #microphone = null; // a promise of the function that closes it
  #playsFrames = canPlayFrames();
  #key = loadValue("live-key") ?? randomKey(); // takes the server back from a session whose connection has died

  // `onRecording` is called with a job to choose in History, and whether to go there.
  constructor({ voices, onRecording }) {
    this.setup = new LiveSetup(voices, showProblem);
    byId("live-start").onclick = () => this.#start();
    byId("live-stop").onclick = () => this.#stop();
    onEnter(byId("live-prompt"), () => this.#start());
    byId("live").ondragover = (event) => event.preventDefault();
    byId("live").ondrop = (event) => {
      event.preventDefault();
      if (!this.#session && event.dataTransfer.files.length) this.setup.choose(event.dataTransfer.files[0]);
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
    saveValue("live-key", this.#key);
    this.#playsFrames.then((playsFrames) => setText(byId("live-fallback"), playsFrames ? "" : MORE_DELAY));

    const interrupted = loadValue("session");
    if (interrupted) {
      showEnd(interrupted, "The session ended when the page was reloaded.");
      onRecording(interrupted, { show: false });
    }
  }

  // Called when the tab is opened, with the form's input for a picture, or null if it has a video to dub.
  open(formPicture) {
    if (!this.#session) this.setup.borrow(formPicture);
  }

  // Called when the server says "Ready".
  noticeReady() {
    if (byId("live-problem").textContent === NOT_READY) showProblem("");
  }

  async #start() {
    const { picture, settings } = this.setup;
    if (!picture) return showProblem("Choose a picture first.");
    pauseSound(byId("live-setup"));
    const session = (this.#session = { interrupts: 0 });
    const fail = (message) => this.#session === session && this.#close(message);
    const cannotPlay = () => fail("The browser could not play the video. Press Start to try again.");
    showState("starting");
    showProblem("");
    showEnd(null, "");
    setText(byId("live-delay"), "–");
    byId("live-player").hidden = byId("live-canvas").hidden = true;
    let image;
    try {
      // Before any real wait, since Safari lets sound start only from a click.
      session.player = (await this.#playsFrames)
        ? new FramePlayer(byId("live-canvas"), cannotPlay)
        : new Mp4Player(byId("live-player"), cannotPlay);
      image = await base64(picture);
    } catch (error) {
      return fail(error.message);
    }
    if (this.#session !== session) return;

    const socket = (session.socket = new WebSocket(new URL("v1/live", location).href.replace(/^http/, "ws")));
    socket.binaryType = "arraybuffer";
    const start = { image, settings, format: session.player.format, sample_rate: SAMPLE_RATE, key: this.#key };
    socket.onopen = () => this.#send("start", start);
    socket.onmessage = ({ data }) => {
      session.heardAt = Date.now();
      if (data instanceof ArrayBuffer) session.player.append(data);
      else this.#receive(JSON.parse(data), session);
    };
    socket.onclose = ({ code }) => {
      const lost = session.heardAt ? "The connection was lost. Press Start to go on." : "The server does not answer.";
      this.#close({ 1000: "", [SERVER_STOPPED]: "The server has stopped." }[code] ?? lost);
    };
  }

  #receive(message, session) {
    switch (message.type) {
      case "ready":
        Object.assign(session, { id: message.id, report: new LiveReport(session.player, message.window_seconds) });
        saveValue("session", message.id);
        setNotes(byId("live-notes"), message.notes.map(plainWords));
        return showState("on");
      case "speech_started":
        return session.report.speechStarted(message);
      case "speech_ended":
        return session.report.speechEnded(message);
      case "window":
        session.player.speechSeconds = message.speech_seconds;
        return;
      case "interrupted":
        if (--session.interrupts === 0) session.player.muteUntil(message.frame);
        return;
      case "note":
        return byId("live-text-notes").append(element("p", plainWords(message.message), "note"));
      case "stopping":
        session.endsAt = Date.now() + 1000 * message.seconds;
        return;
      case "error":
        return showProblem(plainWords(message.message).replace(/^the picture\b/, () => this.setup.picture.name));
      case "ended":
        session.id = message.id;
    }
  }

  #tick() {
    const { state } = byId("live").dataset;
    if (state === "on") this.#session.report.update();
    const left = this.#session?.endsAt && formatDuration((this.#session.endsAt - Date.now()) / 1000);
    setText(byId("live-stopping"), left ? `The server is stopping: this session has about ${left} left.` : "");
    if (state === "stopping" && Date.now() - this.#session.heardAt > STOP_PATIENCE) {
      this.#close("The server does not answer. What it recorded will be in History when it is back.");
    }
  }

  #listen() {
    const [session, pause] = [this.#session, new PauseMeter()];
    session.secondsSent = 0; // of the current utterance
    const send = (samples) => {
      if (this.#microphone !== opening) return;
      if (!session.secondsSent) session.report.addUtterance();
      byId("live-level").value = Math.max(levelOf(samples), byId("live-level").value - 0.05);
      // The server never speaks faster than the clock, so only this makes up the time that a stall has lost.
      const waiting = session.secondsSent - session.report.secondsReturned;
      if (pause.measure(samples) > SHORTEST_PAUSE && waiting > MAX_WAITING) return;
      session.socket.send(samples);
      session.secondsSent += samples.length / SAMPLE_RATE;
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
    byId("live-text-notes").replaceChildren();
    showProblem("");
  }

  #interrupt() {
    const session = this.#session;
    this.#send("interrupt");
    session.interrupts++;
    session.player.muteUntil(Infinity); // until the server says where the dropped speech ends
    session.report.cutOff();
    session.secondsSent = 0; // what the microphone hears next is another
  }

  #stop() {
    const { state } = byId("live").dataset;
    if (state === "starting") this.#close("");
    if (state !== "on") return;
    this.#mute();
    this.#interrupt();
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
    byId("live-text-notes").replaceChildren();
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
  const focused = document.activeElement;
  const hadFocus = byId("live").contains(focused) || (state === "on" && focused === document.body);
  byId("live").dataset.state = state;
  byId("mode-live").dataset.on = state !== "off";
  setText(byId("live-state"), STATES[state]);
  byId("live-start").hidden = byId("live-setup").hidden = state !== "off";
  byId("live-stop").hidden = byId("live-talk").hidden = state === "off";
  byId("live-stop").ariaBusy = state === "stopping"; // not disabled, which would drop the focus
  byId("live-talk").disabled = state !== "on";
  const invitesTyping = state === "on" && !matchMedia("(pointer: coarse)").matches; // a phone's keys would hide the face
  const next = state === "off" ? "live-start" : invitesTyping ? "live-text" : "live-stop";
  if (hadFocus) byId(next).focus({ preventScroll: true });
}

function showEnd(recording, words) {
  saveValue("session", null);
  setText(byId("live-ended"), words);
  byId("live-recording").dataset.id = recording ?? "";
  byId("live-recording").hidden = !recording;
  byId("live-download").hidden = true;
  if (recording) offerDownload(recording);
}

// After a lost connection the server may still be finishing the file. History has it then.
async function offerDownload(id) {
  const job = await call("GET", `v1/videos/${id}`).catch(() => null);
  if (!job?.has_video || byId("live-recording").dataset.id !== id) return;
  Object.assign(byId("live-download"), { href: videoUrl(job), hidden: false });
  reveal(byId("live-download"));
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
