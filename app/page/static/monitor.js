// Polls the server, and keeps the header, the job's panel and the history up to date.

import { Refusal, Unreachable, call } from "./api.js";
import { byId, reveal, sleep } from "./dom.js";
import { JobList } from "./history.js";
import { badge, showActionProblem, showJob } from "./job.js";
import { Player } from "./player.js";
import { Retake } from "./retake.js";
import { showStatus, showUnreachable } from "./status.js";
import { loadValue, saveValue } from "./storage.js";
import { Takes } from "./takes.js";

const [FIRST_PAGE, NEXT_PAGE, MAX_JOBS] = [10, 30, 1000];
const PATIENCE = 4000; // milliseconds without an answer, after which what is shown counts as stale

const unlessDeleted = (request) =>
  request.catch((error) => {
    if (!(error instanceof Refusal && error.status === 404)) throw error;
  });

export class Monitor {
  #jobs = [];
  #deleted = new Set();
  #view = loadValue("history") ?? { chosen: null, limit: FIRST_PAGE };
  #hasMore = false;
  #reachable = true;
  #phase = null;
  #polls = { started: 0, shown: 0 };
  #player = new Player(byId("player"));
  #retake = new Retake(byId("player"));
  #takes = new Takes(byId("player"), (id) => this.#choose(id));
  #list;

  // `onServerChange` is called with the server's phase, when that changes or the server comes back.
  constructor({ defaultPrompt, onJobs, onServerChange, onReuse }) {
    Object.assign(this, { onJobs, onServerChange });
    this.#list = new JobList({ defaultPrompt, onChoose: (id) => this.#choose(id), onMore: () => this.#showOlder() });
    this.#action("cancel", "Not cancelled.", async (job) => {
      // The last first, or each would start as the one before it is cancelled.
      for (const id of job.takes.toReversed()) await unlessDeleted(call("POST", `v1/videos/${id}/cancel`));
    });
    this.#action("delete", "Not deleted.", (job) => {
      return confirm("Delete this video and its files?") && call("DELETE", `v1/videos/${job.id}`);
    });
    this.#action("reuse", "The form was not changed.", onReuse);
    this.#action("start-retake", "Not queued.", async (job) => {
      await this.showNewJob(await this.#retake.submit(job));
      byId("state").focus({ preventScroll: true });
    });
    byId("download").onclick = (event) => {
      if (this.#reachable) return;
      event.preventDefault();
      showActionProblem(`Not downloaded. ${new Unreachable().message}`);
    };
  }

  async run() {
    for (;;) {
      await this.#refresh();
      await sleep(this.#jobs.some((job) => !job.completed_at) ? 400 : 1500);
    }
  }

  async showNewJob(id) {
    this.#view.chosen = id;
    this.#polls.shown = this.#polls.started; // polls under way know nothing of it
    await this.#refresh();
    this.#player.autoplay = true;
    reveal(byId("job"));
  }

  get #chosen() {
    const find = (id) => this.#jobs.find((job) => job.id === id);
    return find(this.#view.chosen) ?? find(this.#jobs[0]?.takes[0]) ?? this.#jobs[0];
  }

  #action(id, failure, perform) {
    const button = byId(id);
    button.onclick = async () => {
      if (button.ariaBusy === "true") return;
      button.ariaBusy = "true";
      showActionProblem();
      try {
        await perform(this.#chosen);
        await this.#refresh();
      } catch (error) {
        showActionProblem(`${failure} ${error.message}`);
      }
      button.ariaBusy = "false";
    };
  }

  #choose(id) {
    this.#view.chosen = id;
    this.#render();
    reveal(byId("job"));
  }

  async #showOlder() {
    this.#view.limit = Math.min(this.#view.limit + NEXT_PAGE, MAX_JOBS);
    await this.#refresh();
  }

  async #refresh() {
    const poll = ++this.#polls.started;
    const lost = () => {
      if (poll <= this.#polls.shown) return;
      this.#reachable = false;
      showUnreachable();
      this.#render();
    };
    const timer = setTimeout(lost, PATIENCE);
    let status, page;
    try {
      [status, page] = await Promise.all([call("GET", "v1/status"), this.#fetchJobs()]);
    } catch {
      return lost();
    } finally {
      clearTimeout(timer);
    }
    if (poll <= this.#polls.shown) return;
    const changed = !this.#reachable || status.phase !== this.#phase;
    if (!this.#reachable) {
      this.#player.reconnect();
      showActionProblem();
    }
    [this.#polls.shown, this.#reachable, this.#phase] = [poll, true, status.phase];
    [this.#jobs, this.#hasMore] = [page.jobs, page.hasMore];
    showStatus(status);
    this.#render();
    this.onJobs(this.#jobs);
    if (changed) this.onServerChange(status.phase);
  }

  // The running jobs, then the newest, and the chosen one and its other takes however old they are.
  async #fetchJobs() {
    const { chosen } = this.#view;
    const limit = Math.min(this.#view.limit + (this.#chosen?.takes.length ?? 1) - 1, MAX_JOBS);
    const [running, newest] = await Promise.all([
      call("GET", "v1/videos?status=in_progress"),
      call("GET", `v1/videos?limit=${limit}`),
    ]);
    const jobs = new Map([...running.data, ...newest.data].map((job) => [job.id, job]));
    const add = async (id) => {
      if (jobs.has(id) || this.#deleted.has(id)) return;
      const job = await unlessDeleted(call("GET", `v1/videos/${id}`));
      if (job) jobs.set(id, job);
      else this.#deleted.add(id);
    };
    if (chosen) await add(chosen);
    await Promise.all(jobs.get(chosen)?.takes.map(add) ?? []);
    return { jobs: [...jobs.values()], hasMore: newest.has_more && limit < MAX_JOBS };
  }

  #render() {
    const [job, reachable] = [this.#chosen, this.#reachable];
    if (job) this.#view.chosen = job.id;
    saveValue("history", this.#view);
    const takes = job?.takes.flatMap((id) => this.#jobs.filter((each) => each.id === id)) ?? [];
    this.#takes.show(takes, job, reachable);
    showJob(job, { takes, reachable, playable: this.#player.follow(job, reachable) });
    this.#retake.follow(job);
    this.#list.show(this.#jobs, job, { reachable, hasMore: this.#hasMore });
    document.title = reachable && job?.status === "in_progress" ? `${badge(job, reachable)} · warmtalk` : "warmtalk";
  }
}
