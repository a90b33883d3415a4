// The panel of the job that is shown.

import { thumbnailUrl, videoUrl } from "./api.js";
import { byId, element, formatDuration, setChildren, setImage, setNotes, setText } from "./dom.js";
import { plainWords } from "./words.js";

const VIDEO_NAME = /\.(mp4|m4v|mov|mkv|webm|avi|mpe?g|m2?ts|wmv|flv)$/i;

export const videoLength = (job) => `${job.seconds_estimated ? "about " : ""}${Number(job.seconds).toFixed(1)} s`;
export const describeSettings = ({ settings }) => `${settings.preset} · seed\u00a0${settings.seed}`;
export const takeNumber = (job) => job.takes.indexOf(job.id) + 1;

export const endedEarly = (job) =>
  job.live ? job.notes.some((note) => note.includes("ended early")) : job.status === "cancelled" && job.has_video;

// What sets it apart from a picture that was animated once.
export function kindOf(job) {
  const isDub = job.settings.region === "face" || VIDEO_NAME.test(job.files.source);
  const kinds = [job.live && "Live session", isDub && "Dub", job.files.continue_from && "Retake"];
  return [...kinds, job.takes.length > 1 && `${job.takes.length} takes`].filter(Boolean).join(" · ");
}

export function badge(job, reachable) {
  if (!job.completed_at && !reachable) return "Unknown";
  if (job.status === "queued") return job.queue_position > 1 ? `No. ${job.queue_position} in queue` : "Next";
  if (job.status === "in_progress") return job.live ? "Live" : `${job.progress} %`;
  return endedEarly(job) ? "Ended early" : { completed: "Done", cancelled: "Cancelled", failed: "Failed" }[job.status];
}

// It is exact at either end, and within a window in between.
const secondsMade = (job) => ((job.seconds * job.windows_done) / job.windows).toFixed(1);

const isAboutWaiting = (note) => note.includes("waiting for a live session");
const isAboutWarmUp = (note) => note.includes("was not warmed");

function headline(job) {
  const left = job.seconds_left ? `about ${formatDuration(job.seconds_left)} left` : "";
  switch (job.status) {
    case "queued":
      if (job.seconds_estimated) return ["Speaking the text", left];
      return [
        job.queue_position > 1 ? `Number ${job.queue_position} in the queue` : "Next in the queue",
        job.notes.some(isAboutWaiting) ? "waiting for a live session to end" : left,
      ];
    case "in_progress":
      if (job.live) return ["A live session", `${videoLength(job)} so far`];
      if (!job.windows_done) return ["Making the first seconds", left];
      return [`${secondsMade(job)} of ${videoLength(job)} made`, left];
    case "completed":
      if (job.live) return ["Recorded live", `${videoLength(job)} of video`];
      return ["Done", `${videoLength(job)} of video, made in ${formatDuration(job.run_seconds)}`];
    case "cancelled":
      return ["Cancelled", job.has_video ? `about ${secondsMade(job)} of ${videoLength(job)} are kept` : ""];
    default:
      return ["Failed", ""];
  }
}

export function showJob(job, { takes, reachable, playable }) {
  const focused = byId("about").contains(document.activeElement) && document.activeElement;
  if (byId("job").dataset.id !== (job?.id ?? "")) showActionProblem();
  byId("player").hidden = !playable;
  byId("poster").hidden = playable || !job;
  byId("waiting").hidden = Boolean(job);
  byId("about").hidden = !job;
  Object.assign(byId("job").dataset, { id: job?.id ?? "", status: job?.status ?? "", reachable });
  if (!job) return;

  if (reachable) setImage(byId("poster"), thumbnailUrl(job));
  const [state, timing] = headline(job);
  const take = job.takes.length > 1 ? `Take ${takeNumber(job)} of ${job.takes.length}: ` : "";
  const stale = !reachable && !job.completed_at;
  setText(byId("state"), take + (stale ? "Waiting for the server" : state));
  setText(byId("timing"), stale ? `Last seen: ${state.toLowerCase()}` : timing);
  setText(byId("error"), plainWords(job.error?.message ?? ""));
  setText(byId("job-prompt"), job.prompt);
  setText(byId("job-text"), job.text ? `“${job.text}”` : "");
  setText(byId("brief"), `${job.size} · ${describeSettings(job)}`);
  byId("progress").value = job.progress;
  byId("progress").hidden = Boolean(job.completed_at) || job.live;
  byId("cancel").hidden = takes.every((each) => each.completed_at);
  setText(byId("cancel"), take ? "Cancel all takes" : "Cancel");
  byId("delete").hidden = !job.completed_at;
  byId("download").hidden = !job.has_video;
  byId("download").href = videoUrl(job);
  byId("subtitles").parentNode.hidden = !(job.status === "completed" && job.settings.subtitles);
  byId("subtitles").href = `${videoUrl(job)}?variant=subtitles`;
  const isShown = (note) => !isAboutWaiting(note) && !(job.completed_at && isAboutWarmUp(note));
  setNotes(byId("notes"), job.notes.filter(isShown).map(plainWords));
  const facts = Object.entries({ ...job.files, ...job.settings, id: job.id }).filter(([, value]) => `${value ?? ""}`);
  setChildren(byId("settings"), facts, ([name, value]) => [element("dt", name), element("dd", String(value))]);
  if (focused?.hidden) byId("state").focus({ preventScroll: true });
}

// Why Cancel, Delete or another of the panel's buttons did not work. With no message, clears the last one.
export function showActionProblem(message = "") {
  setText(byId("action-problem"), plainWords(message));
}
