// The panel of the job that is shown.

import { thumbnailUrl, videoUrl } from "./api.js";
import { byId, element, formatDuration, setChildren, setImage, setNotes, setText } from "./dom.js";

export const videoLength = (job) => `${job.seconds_estimated ? "about " : ""}${Number(job.seconds).toFixed(1)} s`;
export const describeSettings = ({ settings }) => `${settings.preset} · seed\u00a0${settings.seed}`;

function headline(job) {
  const left = job.seconds_left ? `about ${formatDuration(job.seconds_left)} left` : "";
  switch (job.status) {
    case "queued":
      if (job.seconds_estimated) return ["Speaking the text", left];
      return [job.queue_position > 1 ? `Number ${job.queue_position} in the queue` : "Next in the queue", left];
    case "in_progress":
      if (job.live) return ["A live session", `${videoLength(job)} so far`];
      return [`Making window ${Math.min(job.windows_done + 1, job.windows)} of ${job.windows}`, left];
    case "completed":
      if (job.live) return ["Recorded live", `${videoLength(job)} of video`];
      return ["Completed", `${videoLength(job)} of video, made in ${formatDuration(job.run_seconds)}`];
    case "cancelled":
      return ["Cancelled", job.has_video ? `${job.windows_done} of ${job.windows} windows are kept` : ""];
    default:
      return ["Failed", ""];
  }
}

export function showJob(job, { reachable, playable }) {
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
  const stale = !reachable && !job.completed_at;
  setText(byId("state"), stale ? "Waiting for the server" : state);
  setText(byId("timing"), stale ? `Last seen: ${state.toLowerCase()}` : timing);
  setText(byId("error"), job.error?.message ?? "");
  setText(byId("job-prompt"), job.prompt);
  setText(byId("job-text"), job.text ? `“${job.text}”` : "");
  setText(byId("brief"), `${job.size} · ${describeSettings(job)}`);
  byId("progress").value = job.progress;
  byId("progress").hidden = byId("cancel").hidden = Boolean(job.completed_at);
  byId("delete").hidden = !job.completed_at;
  byId("download").hidden = !job.has_video;
  byId("download").href = videoUrl(job);
  setNotes(byId("notes"), job.notes);
  const facts = Object.entries({ ...job.files, ...job.settings, id: job.id }).filter(([, value]) => `${value ?? ""}`);
  setChildren(byId("settings"), facts, ([name, value]) => [element("dt", name), element("dd", String(value))]);
  if (focused?.hidden) byId("state").focus({ preventScroll: true });
}

// Why Cancel, Delete or another of the panel's buttons did not work. With no message, clears the last one.
export function showActionProblem(message = "") {
  setText(byId("action-problem"), message);
}
