// Dead letters by cause.

import { element, shape } from "../common/dom.js";
import { counted, number } from "./format.js";
import { act, badge, empty, figure, heading, lettersLink, patch, table, tone, unread, when } from "./parts.js";

/** @typedef {import("./api.js").Cause} Cause */
/** @typedef {import("./api.js").State} State */

/** @param {Cause} cause */
function trend({ last_hour: counts, trend: word }) {
  const most = Math.max(...counts, 1);
  const bars = counts.map((count, index) => {
    const height = count ? Math.max((24 * count) / most, 3) : 1;
    return shape("rect", { x: 7 * index, y: 24 - height, width: 5, height, rx: 1, class: count ? "some" : "none" });
  });
  const label = `In each five minutes of the last hour: ${counts.join(", ")}`;
  const attributes = { class: `bars ${tone(word)}`, viewBox: "0 0 82 24", role: "img", "aria-label": label };
  return element("div", { class: "row" }, shape("svg", attributes, shape("title", {}, label), ...bars), badge(word));
}

/** @param {Cause} cause */
function title({ id, error, message }) {
  const link = element("a", { href: lettersLink({ cause: id }), class: "lead" }, error || "No error is named");
  return element("div", {}, link, element("p", { class: "faint" }, message));
}

/**
 * @param {State} state
 * @param {Cause} cause
 */
function actions(state, { id, open, failed_again: again }) {
  const [filter, disabled] = [{ cause: id }, open + again === 0];
  const redrive = act(state, "Redrive…", { action: "redrive", filter: open ? filter : { ...filter, state: "failed-again" } }, { disabled });
  return element("div", { class: "row" }, redrive, act(state, "Discard…", { action: "discard", filter }, { disabled }));
}

/** @param {Cause[]} causes */
export function briefCauses(causes) {
  const rows = causes.map((cause) => [title(cause), trend(cause), figure(cause.open + cause.failed_again)]);
  return table("brief", { what: "Cause", trend: "Last hour", "count": "Unresolved" }, rows);
}

/** @param {State} state */
function tiles({ letters: { value } }) {
  if (!value) return null;
  const counts = { open: value.open, "failed-again": value.failed_again, redriven: value.redriven, discarded: value.discarded };
  const tile = (/** @type {[string, number]} */ [state, count]) =>
    element("a", { class: `card tile ${count ? tone(state) : "plain"}`, href: lettersLink({ state }) },
      element("span", { class: "label" }, state.replace("-", " ")), element("strong", { class: "number" }, number(count)));
  return element("div", { class: "tiles" }, ...Object.entries(counts).map(tile));
}

/** @param {State} state */
function list(state) {
  const summary = state.letters.value;
  if (!summary) return [unread(state)];
  if (summary.total === 0) return [empty("There are no dead letters.")];
  const columns = {
    what: "Cause", trend: "Last hour", "count open": "Open", "count again": "Failed again", "count total": "Total",
    "time first": "First seen", "time last": "Last seen", actions: "",
  };
  const rows = summary.causes.map((it) => [
    title(it), trend(it), figure(it.open), figure(it.failed_again), figure(it.total),
    when(it.first_seen, state.now), when(it.last_seen, state.now), actions(state, it),
  ]);
  const rest = summary.ungrouped > 0 && empty(`Rarer causes have ${counted(summary.ungrouped, "dead letter")} more.`);
  return [table("causes", columns, rows), rest];
}

/** @returns {import("./parts.js").View} */
export function causesView() {
  const node = element("div", { class: "stack" });
  const update = (/** @type {State} */ state) =>
    patch(node, heading("Dead letters by cause"), tiles(state), element("div", { class: "card" }, ...list(state)));
  return { node, update };
}
