// One record in full: a dead letter, or one that the group hasn't finished.

import { element } from "../common/dom.js";
import { call } from "./api.js";
import { capital, counted, indentJson, utc } from "./format.js";
import { act, badge, card, empty, heading, lettersLink, problem, progress, prose, signature } from "./parts.js";

/** @typedef {import("../common/dom.js").Child} Child */
/** @typedef {import("./api.js").State} State */
/** @typedef {{ form: "text" | "decoded" | "binary", text: string, bytes: number, is_cut: boolean }} Value */
/** @typedef {{ key: string | null, headers: [string, string | null][], value: Value | null }} Content */
/** @typedef {{ position: string, state: string, timestamp: number | null, reason: string | null, attempts: number | null, redrives: number, error: string | null, message: string | null, content: Content }} Shown */
/** @typedef {Shown & { time: number, format: string, source: string | null, group: string | null, cause: string, first_error: string | null, first_failure: number | null, history: { state: string, audit: import("./api.js").Audit }[] }} Letter */

/** @param {[string, Child][]} pairs those with no value are left out */
function fields(pairs) {
  const known = pairs.filter(([, value]) => value !== null);
  return element("dl", {}, ...known.flatMap(([name, value]) => [element("dt", {}, name), element("dd", {}, value)]));
}

/** @param {Value | null} value */
function valueCard(value) {
  if (!value) return card("Value", empty("It is null: a tombstone."));
  const indented = indentJson(value.text);
  const text = element("pre", { class: `payload ${value.form}`, tabindex: 0 }, indented ?? value.text);
  const onchange = () => (text.textContent = raw.checked ? value.text : indented);
  const raw = element("input", { type: "checkbox", onchange });
  const form = value.form === "text" ? (indented ? "JSON" : "text") : value.form;
  const about = `${counted(value.bytes, "byte")}, ${form}${value.is_cut ? "; only its start is shown" : ""}`;
  const bar = element("div", { class: "row faint" }, element("span", { class: "spacer" }, about), indented && element("label", { class: "row" }, raw, "As stored"));
  return card("Value", bar, value.text && text);
}

/** @param {Content} content */
function contentCards({ key, headers, value }) {
  const none = () => element("span", { class: "faint" }, "null");
  const list = fields(headers.map(([name, text]) => [name, text ?? none()]));
  list.className = "headers mono";
  return [card("Key", element("pre", {}, key ?? none())), valueCard(value), card("Headers", headers.length > 0 ? list : empty("It has none."))];
}

/** @param {Shown} shown */
function errorCard({ error, message }) {
  return (error || message) && card("Error", element("strong", { class: "failure" }, error), message && element("pre", { class: "payload", tabindex: 0 }, message));
}

/** @param {Letter} letter */
function historyCard({ timestamp, first_failure: failed, first_error: error, time, reason, attempts, redrives, history }) {
  const event = (/** @type {string} */ title, /** @type {number | null} */ at, /** @type {Child} */ detail = null) =>
    at !== null && element("li", {}, element("strong", {}, title), detail && element("p", {}, detail), element("p", { class: "faint" }, utc(at)));
  const why = [reason && capital(reason), attempts !== null && `after ${counted(attempts, "attempt")}`, redrives > 0 && `and ${counted(redrives, "redrive")}`];
  return card("History", element("ol", { class: "events" },
    event("Produced", timestamp), event("First failed", failed, error), event("Dead-lettered", time, why.filter(Boolean).join(" ")),
    ...history.map(({ state, audit }) => element("li", {}, element("strong", {}, capital(state)), signature(audit)))));
}

/**
 * @param {Shown} shown
 * @param {Child[]} buttons
 * @param {Child[]} aside
 */
function layout(shown, buttons, aside) {
  const main = element("div", { class: "stack" }, errorCard(shown), ...contentCards(shown.content));
  return {
    top: [badge(shown.state), element("span", { class: "spacer" }), element("div", { class: "row" }, ...buttons)],
    body: element("div", { class: "columns" }, main, element("div", { class: "stack" }, ...aside)),
  };
}

/**
 * @param {State} state
 * @param {Letter} letter
 */
function letterLayout(state, letter) {
  const { position, source, cause, group, format, content: { key } } = letter;
  const link = (/** @type {string} */ text, /** @type {import("./api.js").Filter} */ filter) => element("li", {}, element("a", { href: lettersLink(filter) }, text));
  // A key that is shown with escapes can't be searched for as it is shown.
  const related = element("ul", { class: "links" }, link("All with this cause", { cause }),
    key && !key.includes("\\") && link("All with this key", { key }), source?.includes("/") && link("All of this record", { position: source }));
  const mono = (/** @type {string | null} */ text) => text && element("span", { class: "mono" }, text);
  const about = card("Origin", fields([["Source", mono(source)], ["Group", group], ["Cause", mono(cause)], ["Written by", format]]), related);
  const filter = { position, state: letter.state };
  const buttons = [act(state, "Redrive…", { action: "redrive", filter }), letter.state !== "discarded" && act(state, "Discard…", { action: "discard", filter })];
  return layout(letter, buttons, [historyCard(letter), about]);
}

/**
 * @param {State} state
 * @param {Shown} shown
 */
function pendingLayout(state, shown) {
  const { position, reason, timestamp, attempts, redrives } = shown;
  const about = fields([["Produced", timestamp && utc(timestamp)], ["Attempts used", attempts], ["Redrives", redrives]]);
  const letters = element("p", {}, element("a", { href: lettersLink({ position }) }, "Look for its dead letters"));
  const buttons = shown.state === "finished" ? [] : [act(state, "Retry now…", { action: "retry-now", position }), act(state, "Skip…", { action: "skip", position })];
  return layout(shown, buttons, [card("Where it stands", reason && element("p", {}, prose(capital(reason))), about, letters)]);
}

/**
 * @param {State} state
 * @param {"letter" | "record"} kind
 * @param {string} position
 * @param {AbortSignal} signal set when the view is left
 * @returns {import("./parts.js").View}
 */
export function recordView(state, kind, position, signal) {
  const [extras, body] = [element("div", { class: "row spacer" }), element("div", {}, progress(null, "Reading"))];
  const reload = async () => {
    try {
      const shown = await call(kind, { position }, signal);
      const parts = kind === "letter" ? letterLayout(state, shown) : pendingLayout(state, shown);
      extras.replaceChildren(...element("div", {}, ...parts.top).childNodes);
      body.replaceChildren(parts.body);
    } catch (error) {
      body.replaceChildren(problem(error));
    }
  };
  void reload();
  const title = element("div", {}, element("p", { class: "label" }, kind === "letter" ? "Dead letter" : "Record"), element("div", { class: "row" }, heading(position), extras));
  return { node: element("div", { class: "stack" }, title, body), reload };
}
