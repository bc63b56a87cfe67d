// What several views are made of.

import { element } from "../common/dom.js";
import { ago, capital, number, utc } from "./format.js";

/** @typedef {import("../common/dom.js").Child} Child */
/** @typedef {import("./api.js").State} State */
/** @typedef {import("./action.js").Request} Request */
/**
 * @typedef {object} View
 * @property {HTMLElement} node
 * @property {(state: State) => void} [update] called with each new state
 * @property {() => void} [reload] called when a change has ended
 */

/** @type {Record<string, string>} */
const TONES = {
  idle: "good", working: "good", waiting: "wait", slow: "wait", paused: "parked", outage: "bad", stuck: "bad", dead: "bad",
  open: "wait", redriven: "good", "failed-again": "bad",
  pending: "wait", parked: "parked", finished: "good",
  new: "bad", rising: "bad", steady: "wait", falling: "good",
};

/** @param {string} word a state or a trend */
export function tone(word) {
  return TONES[word] ?? "plain";
}

/** @param {string} word a state or a trend */
export function badge(word) {
  return element("span", { class: `badge ${tone(word)}` }, word.replace("-", " "));
}

/**
 * Gives `parent` these children, keeping the nodes that it has so that focus and selected text outlive an update.
 * The children must have no listeners.
 * @param {Element} parent
 * @param {Child[]} children
 */
export function patch(parent, ...children) {
  const wanted = [...element("div", {}, ...children).childNodes];
  for (const [index, next] of wanted.entries()) {
    const old = parent.childNodes[index];
    if (!old) parent.append(next);
    else if (old instanceof Element && next instanceof Element && old.tagName === next.tagName) {
      for (const name of old.getAttributeNames()) if (!next.hasAttribute(name)) old.removeAttribute(name);
      for (const { name, value } of next.attributes) if (old.getAttribute(name) !== value) old.setAttribute(name, value);
      patch(old, ...next.childNodes);
    } else if (!old.isEqualNode(next)) old.replaceWith(next);
  }
  while (parent.childNodes.length > wanted.length) parent.lastChild?.remove();
}

/**
 * A button that opens the plan of a change. A read-only console has none.
 * @param {State} state
 * @param {string} label
 * @param {Request} request
 * @param {import("../common/dom.js").Attributes} attributes
 */
export function act({ site }, label, request, attributes = {}) {
  return !site.read_only && element("button", { type: "button", "data-request": JSON.stringify(request), ...attributes }, label);
}

/** @param {import("./api.js").Filter} filter */
export function lettersLink(filter) {
  const query = new URLSearchParams(filter).toString();
  return `#/letters${query && "?"}${query}`;
}

/** @param {string} text */
export function heading(text) {
  return element("h1", { tabindex: -1 }, text);
}

/**
 * @param {string} title
 * @param {Child[]} children
 */
export function card(title, ...children) {
  return element("section", { class: "card stack", "aria-label": title }, element("h2", {}, title), ...children);
}

/**
 * A column's name is also its class, and labels its cells on a narrow screen.
 * @param {string} name
 * @param {Record<string, string>} columns titles by class
 * @param {Child[][]} rows
 */
export function table(name, columns, rows) {
  const titles = Object.entries(columns);
  const head = titles.map(([kind, title]) => element("th", { class: kind, scope: "col" }, title));
  const row = (/** @type {Child[]} */ cells) =>
    element("tr", {}, ...titles.map(([kind, title], index) => element("td", { class: kind, "data-title": title }, cells[index])));
  return element("table", { class: name }, element("thead", {}, element("tr", {}, ...head)), element("tbody", {}, ...rows.map(row)));
}

/**
 * @param {number} time
 * @param {number} now
 */
export function when(time, now) {
  return element("time", { title: utc(time) }, time < 0 ? "no time" : ago(now - time));
}

/** @param {number | null} count */
export function figure(count) {
  return element("span", { class: count ? "number" : "number faint" }, count === null ? "–" : number(count));
}

/**
 * A message of the library's, with its `commands` set as code.
 * @param {string} text
 */
export function prose(text) {
  return element("span", {}, ...text.split(/`([^`]+)`/).map((part, index) => (index % 2 ? element("code", {}, part) : part)));
}

/** @param {unknown} error */
export function problem(error) {
  return element("p", { class: "error", role: "alert" }, prose(capital(error instanceof Error ? error.message : String(error))));
}

/**
 * @param {import("./api.js").Step | null} step
 * @param {string} otherwise what to say until there is one
 */
export function progress(step, otherwise) {
  const text = step ? capital(step.doing) : otherwise;
  const count = step && element("span", { class: "number faint" }, `${number(step.done)} of ${number(step.total)}`);
  const bar = element("progress", { "aria-label": text, value: step?.done, max: step?.total });
  return element("div", { class: "progress" }, element("span", {}, text), count, bar);
}

/** @param {string} text */
export function empty(text) {
  return element("p", { class: "empty faint" }, text);
}

/**
 * What stands for the dead letters until they are read.
 * @param {State} state
 */
export function unread({ letters, reading }) {
  return letters.error ? empty("The dead letters can't be read.") : progress(reading, "Reading the dead letters");
}

/** @param {import("./api.js").Audit} audit */
export function signature({ by, at, reason }) {
  return element("p", { class: "faint" }, `${by}, ${utc(at)}`, reason && element("q", {}, reason));
}
