// Explains each wrong value at its own field, and takes the user there.

import { byId, element, setChildren, setText } from "./dom.js";
import { plainWords } from "./words.js";

const fields = () => [...document.querySelectorAll("#form [id^=field-]")]; // in the order of the page
const nameOf = (field) => field.id.replace("field-", "");
const controlsOf = (field) => [...field.querySelectorAll("input:not([type=file]), textarea, select, button")];

// `problems` has a message by field name. One that has no field on the page is shown above the button.
export function showProblems(problems, labels) {
  for (const field of fields()) {
    const [id, message] = [`problem-${nameOf(field)}`, problems[nameOf(field)] ?? ""];
    const line = byId(id) ?? field.appendChild(Object.assign(element("p", "", "problem"), { id, role: "alert" }));
    setText(line, message);
    for (const control of controlsOf(field)) {
      control.ariaInvalid = message ? "true" : null;
      control.setAttribute("aria-describedby", id);
    }
  }
  const names = fields().map(nameOf);
  const elsewhere = Object.keys(problems).filter((name) => !names.includes(name));
  setText(byId("form-problem"), elsewhere.map((name) => problems[name]).join(" "));
  setChildren(
    byId("to-correct"),
    names.filter((name) => problems[name]).map((name) => [name, labels[name]]),
    ([name, label], index) => [
      index ? ", " : "To correct: ",
      Object.assign(element("button", label, "quiet"), { onclick: () => goTo(byId(`field-${name}`)) }),
    ],
  );
}

// The server's problems, with each setting called as the form calls it. A name that is also a plain word counts only
// at the start, and what the user typed, from the first quote on, stays as it is.
export function withLabels(problems, { labels, roles }) {
  const isSetting = (name) => Object.hasOwn(labels, name) && name !== "text" && !roles.includes(name);
  const label = (word) => (isSetting(word) ? `“${labels[word]}”` : word);
  const relabel = (message) => message.replace(/ ['"].*|^\w+|\w+_\w+|\bapg\b/gs, label);
  const reword = ([name, message]) => [name, isSetting(name) ? relabel(plainWords(message)) : plainWords(message)];
  return Object.fromEntries(Object.entries(problems).map(reword));
}

export function goToFirstProblem() {
  const field = fields().find((each) => each.querySelector(".problem:not(:empty)"));
  if (field) goTo(field);
}

export function openSectionOf(name) {
  byId(`field-${name}`)?.closest(".section")?.querySelector("details").setAttribute("open", "");
}

function goTo(field) {
  openSectionOf(nameOf(field));
  field.scrollIntoView({ block: "center" });
  const visible = controlsOf(field).filter((control) => control.offsetParent);
  (visible.find((control) => control.checked) ?? visible[0])?.focus({ preventScroll: true });
}
