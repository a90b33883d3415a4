// Gradio calls `start` once its widgets are on the page. It joins the form on the left to the jobs on the right.

import { byId, reveal } from "./dom.js";
import { Form } from "./form.js";
import { LiveTab } from "./live.js";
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
  new LiveTab({ onRecording: (id) => monitor.showNewJob(id) });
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
