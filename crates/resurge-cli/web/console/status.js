// What the group is doing, and what holds it up.

import { Chart } from "../common/chart.js";
import { element } from "../common/dom.js";
import { briefCauses } from "./causes.js";
import { ago, capital, counted, number } from "./format.js";
import { act, badge, card, empty, figure, heading, patch, progress, prose, signature, table, tone, unread } from "./parts.js";

/** @typedef {import("./api.js").State} State */
/** @typedef {import("./api.js").Status} Status */

/** The healthy states have no rank, or rows would change places with every report. */
const TROUBLES = ["slow", "paused", "outage", "stuck", "dead"];
const LISTED = { causes: 5, records: 5, partitions: 24, changes: 6 };

/** A chart whose caption has the value under the pointer. */
class LiveChart extends Chart {
  /** @type {[number, number][]} each with its age in milliseconds */
  samples = [];
  /** @type {number | undefined} */
  place;

  /**
   * @param {string} title
   * @param {string} colour
   */
  constructor(title, colour) {
    super(title, colour);
    this.node.classList.add("card");
    const move = (/** @type {number | undefined} */ place) => {
      this.place = place;
      this.caption();
    };
    this.plot.addEventListener("pointerleave", () => move(undefined));
    this.plot.addEventListener("pointermove", ({ clientX }) => {
      const { left, width } = this.plot.getBoundingClientRect();
      move(Math.min(Math.max((clientX - left) / width, 0), 1));
    });
  }

  /** @param {[number, number][]} samples */
  show(samples) {
    this.samples = samples.length === 1 ? [samples[0], samples[0]] : samples;
    this.draw(this.samples.map(([, value]) => value), [samples.length > 0 ? ago(samples[0][0]) : "", "now"]);
    this.caption();
  }

  caption() {
    const sample = this.samples[Math.round((this.place ?? 1) * (this.samples.length - 1))];
    const age = sample && this.place !== undefined ? `${ago(sample[0])}: ` : "";
    this.point(sample ? age + number(sample[1]) : "–", this.place);
  }
}

/**
 * @param {State} state
 * @param {Status} status
 */
function verdict(state, { group, state: condition, cause, pauses, partitions, members, notes, next, waiting, parked, held }) {
  const isPartial = condition === "paused" && partitions.some((it) => it.state !== "paused");
  const words = condition === "outage" ? "in an outage" : isPartial ? "partly paused" : condition;
  const canResume = pauses.length > 0 || next.some(([command]) => command.startsWith("resurge resume"));
  const buttons = [
    waiting + parked + held > 0 && act(state, "Retry all now…", { action: "retry-now" }),
    act(state, "Pause…", { action: "pause" }),
    canResume && act(state, "Resume…", { action: "resume" }, { class: pauses.length > 0 && "primary" }),
  ];
  const others = condition === "paused" ? [] : pauses.map(({ title, by }) => `${title}, by ${by}`);
  const facts = [counted(members.length, "member"), `${number(waiting)} waiting`, `${number(parked)} parked`, `${number(held)} held`];
  const advice = next.filter(([command]) => /^resurge (doctor|run)$/.test(command)).map(([command, purpose]) => `\`${command}\` ${purpose}`);
  const remarks = [...others, ...notes, ...advice].map((note) => element("p", { class: "faint" }, prose(capital(note))));
  return element("section", { class: `card verdict ${tone(condition)}` },
    element("div", { class: "words" }, heading(`${group} is ${words}`), cause && element("p", {}, prose(cause)),
      element("p", { class: "faint number" }, facts.join(" · ")), ...remarks),
    element("div", { class: "row" }, ...buttons));
}

/**
 * @param {State} state
 * @param {Status} status
 */
function delays(state, status) {
  /** @type {import("../common/dom.js").Child[][]} */
  const rows = pressing(status).flatMap((it) => it.delayed).slice(0, LISTED.records).map(({ position, attempts, reason, error }) => [
    element("div", {},
      position ? element("a", { href: `#/record/${position}`, class: "lead mono" }, position) : "A record",
      element("span", {}, " ", error),
      element("p", { class: "faint" }, `${counted(attempts, "attempt")} used; ${reason}`)),
    position && element("div", { class: "row" }, act(state, "Retry…", { action: "retry-now", position }), act(state, "Skip…", { action: "skip", position })),
  ]);
  // A corrupt batch has no record to list.
  const unreadable = status.next.find(([, purpose]) => purpose.includes("corrupt"))?.[0].split(" ")[2];
  if (unreadable) rows.unshift([`${unreadable} can't be fetched`, act(state, "Skip…", { action: "skip", position: unreadable })]);
  return rows.length > 0 && card("Records that hold up their keys", table("delays", { what: "Record", actions: "" }, rows));
}

/** @param {Status} status */
function pressing({ partitions }) {
  return partitions.toSorted((one, other) => TROUBLES.indexOf(other.state) - TROUBLES.indexOf(one.state));
}

/** @param {Status} status */
function partitionTable(status) {
  const rows = pressing(status).slice(0, LISTED.partitions).map((it) => [
    element("span", { class: "mono" }, `${it.topic}/${it.partition}`),
    element("span", { title: it.cause }, badge(it.state)), element("span", { class: "faint" }, it.member),
    figure(it.lag), figure(it.waiting + it.parked), figure(it.held),
  ]);
  const columns = { name: "Partition", state: "State", member: "Member", "count lag": "Lag", "count waits": "Retrying", "count held": "Held" };
  const unlisted = status.partitions.length - rows.length;
  return card("Partitions", table("partitions", columns, rows), unlisted > 0 && empty(`and ${number(unlisted)} more`));
}

/** @param {State} state */
function causes(state) {
  const summary = state.letters.value;
  if (!summary?.total) return card("Dead letters", summary ? empty("There are no dead letters.") : unread(state));
  const all = element("a", { href: "#/causes" }, `All causes of ${counted(summary.total, "dead letter")}`);
  return card("Dead letters", briefCauses(summary.causes.slice(0, LISTED.causes)), element("p", {}, all));
}

/** @param {State} state */
function changes({ status, jobs }) {
  const orders = (status.value?.orders ?? []).map((order) => ({ title: order.title, audit: order, outcome: "" }));
  const own = jobs.filter((job) => job.stage === "ended" && !orders.some(({ audit }) => audit.at === job.audit.at));
  const all = [...orders, ...own.map((job) => ({ ...job, outcome: job.error ?? `${job.report?.text} ${job.report?.problem ?? ""}` }))];
  const items = all.toSorted((one, other) => other.audit.at - one.audit.at).slice(0, LISTED.changes).map(({ title, audit, outcome }) =>
    element("li", {}, element("strong", {}, capital(title)), element("p", {}, prose(outcome)), signature(audit)));
  return items.length > 0 && card("Latest changes", element("ol", { class: "events" }, ...items));
}

/** @returns {import("./parts.js").View} */
export function statusView() {
  const [lag, delayed, letters] = [new LiveChart("Lag", "busy"), new LiveChart("Retrying or held", "wait"), new LiveChart("Dead letters a minute", "bad")];
  const [top, left, right] = [element("div"), element("div", { class: "stack" }), element("div", { class: "stack" })];
  const charts = element("div", { class: "charts" }, lag.node, delayed.node, letters.node);
  const update = (/** @type {State} */ state) => {
    const { site, history, now, status: { value: status, error } } = state;
    const unknown = site.group && !error && progress(null, "Reading the group");
    patch(top, status ? verdict(state, status) : element("div", { class: "stack" }, heading(site.group ?? site.dlt ?? ""), unknown));
    [lag.node.hidden, delayed.node.hidden] = [!site.group || status?.lag === null, !site.group];
    lag.show(history.map(([at, records]) => [now - at, records]));
    delayed.show(history.map(([at, , records]) => [now - at, records]));
    letters.show(state.letters.value?.arrivals.map((count, index, all) => [(all.length - 1 - index) * 60_000, count]) ?? []);
    const [held, partitions] = status ? [delays(state, status), partitionTable(status)] : [];
    patch(left, causes(state), partitions);
    patch(right, held, changes(state));
  };
  return { node: element("div", { class: "stack" }, top, charts, element("div", { class: "columns" }, left, right)), update };
}
