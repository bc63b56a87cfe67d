// The picture of one consumer: its partitions, its members and its topics, with records moving between them.

import { element } from "../common/dom.js";
import { TONES, clock } from "./film.js";

/** A zone draws this many records, and counts the rest. */
const TOKENS_MAX = 10;

/** @type {Record<string, [string, string]>} */
const HEALTH = { up: ["up", "good"], probing: ["guard open", "wait"], evicted: ["evicted", "bad"], down: ["down", "bad"] };

/**
 * @param {string} kind
 * @param {string} name
 */
function zone(kind, name) {
  const [tokens, badge] = [element("div", { class: "tokens" }), element("span", { class: "badge" })];
  const header = element("header", {}, element("span", { class: "label" }, kind), element("span", { class: "mono name", title: name }, name), badge);
  return { node: element("div", { class: "zone" }, header, tokens), tokens, badge };
}

export class Stage {
  /**
   * @param {import("./film.js").Film} film
   * @param {import("./film.js").Run} run
   */
  constructor(film, { topics }) {
    this.film = film;
    this.cells = film.records.map(({ offset }) => element("span", { class: "cell", hidden: true }, offset));
    this.commits = Array.from({ length: film.partitions }, () => element("span", { class: "faint number" }));
    const rows = this.commits.map((commit, partition) => {
      const cells = this.cells.filter((_, record) => film.records[record].partition === partition);
      const name = element("span", { class: "mono" }, `${topics.source}/${partition}`);
      return element("div", { class: "partition" }, element("header", {}, name, commit), element("div", { class: "cells" }, ...cells));
    });
    this.members = film.members.map((name) => zone("member", name));
    this.retries = topics.retry.map((name) => zone("retry", name));
    this.letters = topics.dead_letter ? [zone("dead letters", topics.dead_letter)] : [];
    /** @type {Map<number, { node: HTMLElement, detail: HTMLElement, bar: HTMLElement }>} by record */
    this.tokens = new Map();
    const group = (/** @type {{ node: Node }[]} */ zones) => zones.length > 0 && element("div", { class: "zones" }, ...zones.map((it) => it.node));
    const log = element("div", { class: film.records.length > 60 ? "log dense" : "log" }, ...rows);
    this.node = element("div", { class: "stage" }, log, group(this.members), group([...this.retries, ...this.letters]));
  }

  /** @param {import("./film.js").Standing} standing */
  zoneOf({ state, member, topic }) {
    if (state === "parked") return this.retries[topic];
    if (state === "dead-lettered") return this.letters[0];
    return ["acquired", "running", "waiting", "held"].includes(state) ? this.members[member ?? 0] : undefined;
  }

  /** @param {number} record */
  token(record) {
    const { partition, offset, key } = this.film.records[record];
    const [detail, bar] = [element("small", { class: "number" }), element("i")];
    const name = element("b", {}, element("span", { class: "mono" }, `${partition}@${offset}`), " ", key);
    return { node: element("div", { title: key }, name, detail, bar), detail, bar };
  }

  /**
   * Puts every record where it is now.
   * @param {import("./film.js").Moment} moment
   * @param {boolean} glides whether those that have moved are animated
   */
  arrange({ standings, health, commits }, glides) {
    const origins = new Map([...this.tokens].map(([record, { node }]) => [record, node.getBoundingClientRect()]));
    /** @type {Map<ReturnType<typeof zone>, number[]>} */
    const contents = new Map([...this.members, ...this.retries, ...this.letters].map((it) => [it, []]));
    this.cells.forEach((cell, record) => {
      const [standing, { key }] = [standings[record], this.film.records[record]];
      cell.hidden = !standing;
      if (!standing) return;
      cell.className = `cell ${TONES[standing.state]} ${standing.state}`;
      cell.title = `key ${key}: ${standing.state}${standing.deliveries ? `, delivery count ${standing.deliveries}` : ""}`;
      const place = this.zoneOf(standing);
      if (place) contents.get(place)?.push(record);
    });
    const earlier = this.tokens;
    this.tokens = new Map();
    for (const [place, records] of contents) {
      records.sort((one, other) => Number(standings[other].state === "running") - Number(standings[one].state === "running"));
      const nodes = records.slice(0, TOKENS_MAX).map((record) => {
        const token = earlier.get(record) ?? this.token(record);
        token.node.className = `token ${TONES[standings[record].state]} ${standings[record].state}`;
        this.tokens.set(record, token);
        return token.node;
      });
      const rest = records.length > TOKENS_MAX ? [element("span", { class: "faint" }, `+${records.length - TOKENS_MAX} more`)] : [];
      place.tokens.replaceChildren(...nodes, ...rest);
      const member = this.members.indexOf(place);
      const [text, tone] = member < 0 ? [String(records.length), ""] : HEALTH[health[member] ?? "down"];
      Object.assign(place.badge, { textContent: text, className: `badge ${tone}` });
    }
    this.commits.forEach((node, partition) => (node.textContent = commits[partition] ? `committed ${commits[partition]}` : ""));
    if (glides && !matchMedia("(prefers-reduced-motion: reduce)").matches) this.glide(origins);
  }

  /** @param {Map<number, DOMRect>} origins */
  glide(origins) {
    for (const [record, { node }] of this.tokens) {
      node.getAnimations().forEach((animation) => animation.cancel());
      const [from, to] = [origins.get(record) ?? this.cells[record].getBoundingClientRect(), node.getBoundingClientRect()];
      const translate = [`${from.left - to.left}px ${from.top - to.top}px`, "0 0"];
      if (from.left !== to.left || from.top !== to.top) node.animate({ translate }, { duration: 220, easing: "ease-out" });
    }
  }

  /**
   * Counts down locks and due times.
   * @param {import("./film.js").Moment} moment
   */
  tick({ standings, time }) {
    for (const [record, { detail, bar }] of this.tokens) {
      const { state, attempt, deliveries, due_ms, lock_ms, since_ms, locked_ms } = standings[record];
      const [start, end] = lock_ms === null ? [since_ms, due_ms] : [locked_ms, lock_ms];
      const count = lock_ms === null ? attempt > 0 && `attempt ${attempt}` : `delivery ${deliveries}`;
      const left = end !== null && (end > time ? `${lock_ms === null ? "due in" : "lock"} ${clock(end - time)}` : "due");
      detail.textContent = [count, left || (state !== "dead-lettered" && (attempt > 0 ? state : "untried"))].filter(Boolean).join(" · ");
      bar.style.width = end === null ? "0" : `${(100 * Math.max(end - time, 0)) / Math.max(end - start, 1)}%`;
    }
  }
}
