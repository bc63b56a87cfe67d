// The list of dead letters, the newest first. Its filter and its page are in the address.

import { element } from "../common/dom.js";
import { call } from "./api.js";
import { counted, number, utc } from "./format.js";
import { act, badge, empty, heading, lettersLink, patch, problem, progress, table, unread } from "./parts.js";

/** @typedef {import("./api.js").State} State */
/** @typedef {import("./api.js").Filter} Filter */
/** @typedef {{ position: string, time: number, state: string, error: string, message: string, key: string, value: string }} Row */
/** @typedef {{ rows: Row[], candidates: number, left: number, next: number[] | null }} Page */

const PAGE_LETTERS = 50;

/** @type {Record<string, [string, string]>} what the search box can mean, with a label and an example */
const SEARCHES = {
  grep: ["Text", "in the key, value, headers or error"],
  key: ["Key", "the exact key"],
  header: ["Header", "NAME=VALUE"],
  position: ["Position", "orders/3@42"],
};
const STATES = { "": "Any state", open: "Open", "failed-again": "Failed again", redriven: "Redriven", discarded: "Discarded" };
const TIMES = { "": "Any time", "15m": "Last 15 minutes", "1h": "Last hour", "24h": "Last 24 hours", "7d": "Last 7 days" };

/** @type {Map<string, string>} for each page that has been reached, the one before it */
const newerPages = new Map();

/**
 * @param {string} name
 * @param {string} label
 * @param {Record<string, string>} choices
 * @param {string} chosen which needn't be among them
 */
function select(name, label, choices, chosen = "") {
  const all = Object.entries(chosen in choices ? choices : { ...choices, [chosen]: chosen });
  return element("select", { name, id: name, "aria-label": label }, ...all.map(([value, text]) => element("option", { value, selected: value === chosen }, text)));
}

/**
 * @param {State} state
 * @param {Filter} filter
 */
function filterForm({ letters }, filter) {
  const meaning = Object.keys(SEARCHES).find((name) => name in filter) ?? "grep";
  const by = select("by", "Search by", Object.fromEntries(Object.entries(SEARCHES).map(([name, [label]]) => [name, label])), meaning);
  const text = element("input", { type: "search", id: "search", "aria-label": "Search", value: filter[meaning], placeholder: SEARCHES[meaning][1], spellcheck: "false", autocomplete: "off" });
  const causes = (letters.value?.causes ?? []).map(({ id, error, message }) => [id, `${error || id}: ${message}`.slice(0, 70)]);
  const menus = [
    select("cause", "Cause", Object.fromEntries([["", "Any cause"], ...causes]), filter.cause),
    select("state", "State", STATES, filter.state),
    select("since", "Time", TIMES, filter.since),
  ];
  const apply = () => {
    const all = { ...filter, [meaning]: "", [by.value]: text.value, ...Object.fromEntries(menus.map((menu) => [menu.name, menu.value])) };
    const link = lettersLink(Object.fromEntries(Object.entries(all).filter(([, value]) => value)));
    if (link === location.hash) dispatchEvent(new HashChangeEvent("hashchange"));
    else location.hash = link;
  };
  by.addEventListener("change", () => (text.placeholder = SEARCHES[by.value][1]));
  for (const menu of menus) menu.addEventListener("change", apply);
  const onsubmit = (/** @type {Event} */ event) => {
    event.preventDefault();
    apply();
  };
  const search = element("div", { class: "search" }, by, text, element("button", { id: "find" }, "Find"));
  // An address can say more than the form has room for.
  const others = Object.keys(filter).filter((name) => name !== meaning && menus.every((menu) => menu.name !== name));
  const remover = (/** @type {string} */ name) => {
    const href = lettersLink(Object.fromEntries(Object.entries(filter).filter(([other]) => other !== name)));
    return element("a", { class: "button", href, title: "Remove this filter" }, `${name}: ${filter[name]} ×`);
  };
  const form = element("form", { class: "filters", role: "search", onsubmit }, search, ...menus);
  return element("div", { class: "stack" }, form, others.length > 0 && element("div", { class: "row" }, ...others.map(remover)));
}

/** @param {Row[]} rows */
function rowTable(rows) {
  const columns = { at: "Dead letter", state: "State", key: "Key", what: "Error", value: "Value" };
  return table("letters", columns, rows.map(({ position, time, state, error, message, key, value }) => [
    element("div", {},
      element("a", { href: `#/letter/${position}`, class: "lead mono", title: position }, position.split("/")[1]),
      element("p", { class: "faint number" }, utc(time))),
    badge(state),
    element("p", { class: "mono" }, key),
    element("div", {}, element("p", {}, error), element("p", { class: "faint" }, message)),
    element("p", { class: "mono faint" }, value),
  ]));
}

/**
 * @param {State} first
 * @param {URLSearchParams} query
 * @param {AbortSignal} signal set when the view is left
 * @returns {import("./parts.js").View}
 */
export function lettersView(first, query, signal) {
  const { before, ...filter } = Object.fromEntries(query);
  const isSearch = Object.keys(SEARCHES).some((name) => name in filter);
  const [top, controls, body] = [element("div", { class: "row" }), element("div"), element("div", { class: "card stack" })];
  let [state, loads, total] = [first, 0, 0];
  /** @type {Page | undefined} */
  let page;
  /** @type {unknown} */
  let failure;
  let isLoading = true;

  /**
   * @param {Page} shown
   * @param {boolean} isFirst whether it is the one above the list, which the keyboard uses
   */
  function pager({ rows, candidates, left, next }, isFirst) {
    const here = lettersLink(before ? { ...filter, before } : filter);
    const older = next && lettersLink({ ...filter, before: next.join("_") });
    if (older) newerPages.set(older, here);
    const last = candidates - left;
    const range = isSearch
      ? `${number(rows.length)} found${next ? ", and older ones aren't searched yet" : ""}`
      : `${number(last - rows.length + 1)}–${number(last)} of ${number(candidates)}`;
    const link = (/** @type {string} */ id, /** @type {string} */ text, /** @type {string | null} */ href) =>
      element("a", { id: isFirst && id, class: "button", href: href || null, "aria-disabled": !href && "true" }, text);
    const newer = before ? (newerPages.get(here) ?? lettersLink(filter)) : null;
    return element("nav", { class: "row pager", "aria-label": "Pages" },
      element("span", { class: "faint number spacer", role: isFirst && "status" }, range), link("newer", "← Newer", newer), link("older", "Older →", older));
  }

  function draw() {
    const all = Object.keys(filter).length > 0 ? "matching" : "all";
    const fresh = (state.letters.value?.total ?? 0) - total;
    const disabled = !page?.rows.length;
    patch(top, heading("Dead letters"),
      element("span", { class: "spacer" }, page && fresh > 0 && element("button", { type: "button", class: "link", "data-reload": true }, `${counted(fresh, "new one")}: refresh`)),
      element("div", { class: "row" },
        act(state, `Redrive ${all}…`, { action: "redrive", filter }, { disabled }), act(state, `Discard ${all}…`, { action: "discard", filter }, { disabled })));
    body.ariaBusy = String(isLoading);
    if (failure) patch(body, problem(failure));
    else if (!page) patch(body, state.letters.value ? progress(null, "Reading") : unread(state));
    else {
      const searched = { doing: "searching", done: page.candidates - page.left, total: page.candidates };
      const nothing = empty(all === "all" && !before ? "There are no dead letters." : "No dead letter matches.");
      const hasRows = page.rows.length > 0;
      const above = isLoading ? progress(searched, "") : hasRows ? pager(page, true) : nothing;
      patch(body, above, hasRows && rowTable(page.rows), !isLoading && page.rows.length > 10 && pager(page, false));
    }
  }

  /** A search comes in parts, so that it shows what it has found and can be left. */
  async function load() {
    const own = ++loads;
    /** @type {Row[]} */
    const rows = [];
    /** @param {number[] | null} from */
    const more = async (from) => {
      /** @type {Page} */
      const part = await call("letters", { filter, before: from, limit: PAGE_LETTERS - rows.length }, signal);
      if (own !== loads) return;
      rows.push(...part.rows);
      [page, isLoading] = [{ ...part, rows }, part.next !== null && rows.length < PAGE_LETTERS];
      draw();
      if (isLoading) await more(part.next);
    };
    [failure, total] = [undefined, state.letters.value?.total ?? 0];
    await more(before ? before.split("_").map(Number) : null).catch((error) => {
      [failure, isLoading] = [error, false];
      draw();
    });
  }

  const update = (/** @type {State} */ latest) => {
    state = latest;
    if (loads === 0 && state.letters.value) {
      controls.replaceChildren(filterForm(state, filter));
      void load();
    }
    draw();
  };
  return { node: element("div", { class: "stack" }, top, controls, body), update, reload: load };
}
