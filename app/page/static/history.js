// The list of jobs. It is one stop for the Tab key, and the arrow keys move within it.

import { thumbnailUrl } from "./api.js";
import { byId, setImage, setText } from "./dom.js";
import { badge, describeSettings, endedEarly, kindOf, takeNumber, videoLength } from "./job.js";

const MOVES = { ArrowUp: -1, ArrowDown: 1, PageUp: -10, PageDown: 10, Home: -Infinity, End: Infinity };

// The takes of a request share an entry: that of the chosen one, or else of the first.
function byRequest(jobs, chosen) {
  const requests = new Map(jobs.map((job) => [job.takes[0], []]));
  for (const job of jobs) requests.get(job.takes[0]).push(job);
  return [...requests.values()].map((takes) => {
    takes.sort((one, other) => takeNumber(one) - takeNumber(other));
    const job = takes.includes(chosen) ? chosen : takes[0];
    return { job, current: takes.find((take) => !take.completed_at) ?? job };
  });
}

// Not the default prompt, which would give most entries the same title.
function titleOf({ text, prompt, files, filename, live }, defaultPrompt) {
  if (text) return `“${text.slice(0, 200)}”`;
  if (prompt !== defaultPrompt) return prompt;
  return live ? filename : [files.source, files.audio].filter(Boolean).join(" + ");
}

export class JobList {
  #list = byId("jobs");

  constructor({ defaultPrompt, onChoose, onMore }) {
    this.defaultPrompt = defaultPrompt;
    this.#list.onclick = ({ target }) => target.closest(".entry") && onChoose(target.closest(".entry").dataset.id);
    this.#list.addEventListener("focusin", ({ target }) => this.#setTabStop(target));
    this.#list.onkeydown = async (event) => {
      if (!(event.key in MOVES)) return;
      event.preventDefault();
      const index = this.#entries.indexOf(event.target) + MOVES[event.key];
      if (index >= this.#entries.length && !byId("more").hidden) await onMore();
      this.#focus(index);
    };
    byId("more").onclick = async () => {
      const before = this.#entries;
      await onMore();
      this.#entries.find((entry) => !before.includes(entry))?.focus();
    };
  }

  get #entries() {
    return [...this.#list.children];
  }

  show(allJobs, chosen, { reachable, hasMore }) {
    const requests = byRequest(allJobs, chosen);
    const jobs = requests.map(({ job }) => job);
    byId("history").hidden = !jobs.length;
    byId("more").hidden = !hasMore;
    const focusedAt = this.#entries.indexOf(document.activeElement);
    const existing = new Map(this.#entries.map((entry) => [entry.dataset.id, entry]));
    const entries = jobs.map((job) => existing.get(job.id) ?? byId("entry").content.firstElementChild.cloneNode(true));
    requests.forEach((request, index) => this.#fill(entries[index], request, chosen, reachable));
    if (entries.length !== existing.size || this.#entries.some((entry, index) => entry !== entries[index])) {
      this.#arrange(entries);
    }
    if (focusedAt < 0) this.#setTabStop(entries[jobs.indexOf(chosen)]);
    else if (!this.#list.contains(document.activeElement)) this.#focus(focusedAt); // its job was deleted
  }

  // A node that is moved loses the focus, so the others move around the one that has it.
  #arrange(entries) {
    const at = entries.indexOf(document.activeElement);
    if (at < 0) return this.#list.replaceChildren(...entries);
    for (const entry of this.#entries) if (entry !== entries[at]) entry.remove();
    entries[at].before(...entries.slice(0, at));
    entries[at].after(...entries.slice(at + 1));
  }

  #fill(entry, { job, current }, chosen, reachable) {
    const when = new Date(1000 * job.created_at).toLocaleString([], { dateStyle: "medium", timeStyle: "short" });
    Object.assign(entry.dataset, { id: job.id, status: endedEarly(current) ? "cancelled" : current.status });
    entry.ariaCurrent = job === chosen;
    if (reachable) setImage(entry.querySelector("img"), thumbnailUrl(job));
    setText(entry.querySelector(".title"), titleOf(job, this.defaultPrompt));
    setText(entry.querySelector(".facts"), `${videoLength(job)} · ${describeSettings(job)}`);
    setText(entry.querySelector(".kind"), kindOf(job));
    setText(entry.querySelector("time"), when);
    setText(entry.querySelector(".badge"), badge(current, reachable));
  }

  #focus(index) {
    this.#entries[Math.max(0, Math.min(index, this.#entries.length - 1))]?.focus();
  }

  #setTabStop(stop) {
    for (const entry of this.#entries) entry.tabIndex = entry === stop ? 0 : -1;
  }
}
