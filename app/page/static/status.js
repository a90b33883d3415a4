// The header: whether the server answers, and how far its restore or start-up has come.

import { byId, element, formatBytes, setChildren, setNotes, setText } from "./dom.js";
import { plainWords } from "./words.js";

let answering = true;

export const isServerAnswering = () => answering;

export function showStatus(status) {
  answering = true;
  setText(byId("device"), status.workers > 1 ? `${status.workers} × ${status.device}` : (status.device ?? ""));
  const phases = { ready: "Ready", restoring: "Setting up", starting: "Starting", stalled: "Stalled", stopping: "Stopping", failed: "Stopped" };
  setText(byId("server"), phases[status.phase]);
  byId("server").className = byId("starting").dataset.phase = status.phase;
  byId("stand-in").hidden = !status.stand_in;
  byId("starting").hidden = status.phase === "ready";
  const invitation = ["failed", "stopping"].includes(status.phase) ? "." : ". You can queue a video meanwhile.";
  setText(byId("starting-detail"), plainWords(status.detail || "Starting").replace(/\.$/, "") + invitation);
  setChildren(byId("steps"), status.steps, (step) =>
    Object.assign(element("li", step.name, step.status), { title: `${step.status}: ${step.detail}` }),
  );
  const loading = status.phase === "starting" ? [{ label: "", done: status.fraction, total: 1 }] : [];
  setChildren(byId("work"), [...status.work, ...loading], progressBar);
  setNotes(byId("server-notes"), status.notes);
  byId("second-speaker").dataset.offered = status.two_speakers;
  byId("proof").hidden = !status.proof_video;
  byId("proof").querySelector("a").href = status.proof_video ?? "";
}

export function showUnreachable() {
  answering = false;
  setText(byId("server"), "Server not answering");
  byId("server").className = "failed";
  if (byId("starting").dataset.phase !== "failed") byId("starting").hidden = true; // its last words stay
}

function progressBar({ label, done, total, unit }) {
  const amount = unit === "bytes" ? `${formatBytes(done)} of ${formatBytes(total)}` : `${done} of ${total} ${unit}`;
  const bar = Object.assign(element("progress"), { max: total }, done ? { value: done } : {});
  return label ? [element("p", `${label}: ${amount}`, "note"), bar] : bar;
}
