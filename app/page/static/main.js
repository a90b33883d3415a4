// Gradio calls `start` once its widgets are on the page. It joins the form on the left to the jobs on the right.

import { call } from "./api.js";
import { byId, reveal } from "./dom.js";
import { Form } from "./form.js";
import { LiveTab } from "./live.js";
import { showMode, startModes } from "./modes.js";
import { Monitor } from "./monitor.js";

export async function start(widgets) {
  const form = new Form(widgets, (id) => {
    byId("reused").hidden = true;
    monitor.showNewJob(id);
  });
  const monitor = new Monitor({
    onJobs: (jobs) => form.noticeFailures(jobs),
    onServerChange: () => form.restartPreview(),
    onReuse: async (job) => offerUndo(await form.draft.fillFrom(job)),
  });
  startModes(() => {});
  new LiveTab({
    onRecording: async (id, { show }) => {
      if (show) showMode("animate");
      await monitor.showNewJob(id);
      if (show) byId("state").focus({ preventScroll: true });
    },
  });
  call("GET", "page/login").then(({ logged_in }) => (byId("log-out").hidden = !logged_in), () => {});
  byId("skip").onclick = () => (document.querySelector(".entry[tabindex='0']") ?? byId("job")).focus();
  await form.start();
  monitor.run();
}

function offerUndo(undo) {
  const banner = byId("reused");
  banner.hidden = false;
  banner.focus({ preventScroll: true });
  reveal(banner);
  banner.querySelector("button").onclick = () => {
    undo();
    banner.hidden = true;
    byId("reuse").focus({ preventScroll: true });
  };
}
