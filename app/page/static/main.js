// Gradio calls `start` once its widgets are on the page. It joins the form on the left to the jobs on the right.

import { call } from "./api.js";
import { byId, guardDoubleClicks } from "./dom.js";
import { Form } from "./form.js";
import { LiveTab } from "./live.js";
import { isLiveShown, showMode, startModes } from "./modes.js";
import { Monitor } from "./monitor.js";

export async function start(widgets) {
  guardDoubleClicks();
  const form = new Form(widgets, (id) => monitor.showNewJob(id));
  const monitor = new Monitor({
    defaultPrompt: widgets.default_prompt,
    onJobs: (jobs) => form.noticeFailures(jobs),
    onServerChange: (phase) => {
      form.restartPreview();
      if (phase === "ready") live.noticeReady();
    },
    onReuse: (job) => form.fillFrom(job),
  });
  const openLive = () => live.open(form.draft.values.mode === "animate" ? form.draft.inputs.source : null);
  startModes({ onFormMode: (mode) => form.draft.switchMode(mode), onLive: openLive });
  const live = new LiveTab({
    voices: widgets.voices,
    onRecording: async (id, { show }) => {
      if (show) showMode(form.draft.values.mode);
      await monitor.showNewJob(id);
      if (show) byId("state").focus({ preventScroll: true });
    },
  });
  call("GET", "page/login").then(({ logged_in }) => (byId("log-out").hidden = !logged_in), () => {});
  byId("skip").onclick = () => (document.querySelector(".entry[tabindex='0']") ?? byId("job")).focus();
  await live.setup.restore();
  await form.start();
  if (isLiveShown()) openLive();
  document.body.dataset.ready = ""; // which shows the controls
  monitor.run();
}
