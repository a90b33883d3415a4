// Small DOM helpers. Whatever a user wrote is only ever set as text.

export const FPS = 25;

export const byId = (id) => document.getElementById(id);
export const sleep = (milliseconds) => new Promise((done) => setTimeout(done, milliseconds));
export const once = (target, name) => new Promise((done) => target.addEventListener(name, done, { once: true }));
export const reveal = (node) => node.scrollIntoView({ behavior: "smooth", block: "nearest" });

export function onEnter(input, callback) {
  input.onkeydown = (event) => {
    if (event.key !== "Enter" || event.isComposing) return;
    event.preventDefault(); // or the same key would press a button that the callback gives the focus to
    callback();
  };
}

export function pauseSound(root) {
  for (const media of root.querySelectorAll("audio, video:not([muted])")) media.pause();
}

// A click may put another button in its place, as Start does Stop. The second half of a double click must not press that.
export function guardDoubleClicks() {
  let firstPressed;
  const guard = (event) => {
    const pressed = event.target.closest("button, a");
    if (event.detail === 1) firstPressed = pressed;
    if (event.detail < 2 || !pressed || pressed === firstPressed) return;
    event.preventDefault();
    event.stopPropagation();
  };
  document.addEventListener("click", guard, true);
}

export function element(tag, text = "", className = "") {
  return Object.assign(document.createElement(tag), { textContent: text, className });
}

export function setText(node, text) {
  if (node.textContent !== text) node.textContent = text; // or a selection in it would be lost
}

// Replaces a node's children, if the items that they are built from have changed.
export function setChildren(node, items, build) {
  const key = JSON.stringify(items);
  if (node.key !== key) node.replaceChildren(...items.flatMap(build));
  node.key = key;
}

export const setNotes = (node, notes) => setChildren(node, notes, (note) => element("p", note, "note"));

export function formatDuration(seconds) {
  if (seconds < 90) return `${Math.max(1, Math.round(seconds))} s`;
  return seconds < 5400 ? `${Math.round(seconds / 60)} min` : `${(seconds / 3600).toFixed(1)} h`;
}

export function formatBytes(bytes) {
  if (bytes < 1e6) return `${Math.ceil(bytes / 1e3)} kB`;
  return bytes < 1e9 ? `${(bytes / 1e6).toFixed(1)} MB` : `${(bytes / 1e9).toFixed(1)} GB`;
}

// An image that failed to load is asked for again, though not at every poll.
export function setImage(image, url) {
  const retry = image.failedAt < Date.now() - 3000;
  if (image.getAttribute("src") === url && !retry) return;
  Object.assign(image, { failedAt: undefined, src: url, onerror: () => (image.failedAt = Date.now()) });
}
