// The frame around the views: routes, the token, the keyboard, and keeping the state fresh.

import { element, themeButton } from "../common/dom.js";
import { follow, isOnShow, propose } from "./action.js";
import { Unauthorized, call, keepToken, shareToken } from "./api.js";
import { causesView } from "./causes.js";
import { ago, capital, number } from "./format.js";
import { lettersView } from "./letters.js";
import { badge, heading, patch, problem, progress, prose } from "./parts.js";
import { recordView } from "./record.js";
import { statusView } from "./status.js";

/** @typedef {import("./api.js").State} State */

const INTERVAL = 1000;

/** What was last seen this many milliseconds ago is no longer live. */
const STALE = 20_000;

const TABS = [["#/", "Status"], ["#/causes", "Causes"], ["#/letters", "Dead letters"]];
const KEYS = [["1 2 3", "views"], ["/", "search"], ["j k", "rows"], ["n p", "pages"], ["Esc", "close"]];

const [tabs, facts] = [element("nav", { class: "tabs", "aria-label": "Views" }), element("div", { class: "row facts" })];
const [notices, main] = [element("div", { class: "stack notices" }), element("main")];

/** @type {State | undefined} */
let state;
/** @type {import("./parts.js").View | undefined} */
let view;
let leaving = new AbortController();
let [asked, answered] = [0, 0];
/** @type {Set<number>} the changes that have ended with no dialog open, whose outcomes stay on the page until looked at */
const unseen = new Set();

/** Takes the token out of the address, so that a link that is copied doesn't carry it. */
function takeToken() {
  const [, rest, token] = /^(.*?)[#?&]token=([^&]*)$/.exec(location.hash) ?? [];
  if (token === undefined) return;
  keepToken(token);
  history.replaceState(null, "", rest || "#/");
}

function route() {
  if (!state) return;
  const [path, query] = location.hash.slice(1).split(/\?(.*)/s);
  const [, name = "", position = ""] = /^\/([a-z]*)\/?(.*)$/.exec(path) ?? [];
  const focused = document.activeElement?.id;
  leaving.abort();
  leaving = new AbortController();
  if (name === "letter" || name === "record") view = recordView(state, name, position.replace("%40", "@"), leaving.signal);
  else if (name === "letters") view = lettersView(state, new URLSearchParams(query), leaving.signal);
  else view = name === "causes" ? causesView() : statusView();
  const current = name === "causes" ? 1 : name.startsWith("letter") ? 2 : 0;
  patch(tabs, ...TABS.map(([href, text], index) => element("a", { href, "aria-current": index === current && "page" }, text)));
  main.replaceChildren(view.node);
  view.update?.(state);
  scrollTo(0, 0);
  ((focused && document.getElementById(focused)) || main.querySelector("h1"))?.focus({ preventScroll: true });
}

/** @param {State["jobs"][number]} job */
function banner({ id, title, stage, progress: step, report, error }) {
  const tone = stage === "running" ? "busy" : error || report?.problem ? "bad" : "good";
  const words = stage === "running" ? progress(step, "Carrying it out") : prose(error ?? `${report?.text} ${report?.problem ?? ""}`);
  return element("div", { class: `card running ${tone}` },
    element("strong", {}, capital(title)), words, element("button", { type: "button", "data-job": id }, "Show"));
}

/**
 * @param {State} latest
 * @param {unknown} [failure] why it may be out of date
 */
function drawFrame({ site, status, letters, jobs, now }, failure) {
  const condition = status.value?.state;
  const looks = site.group ? [status, letters] : [letters];
  const age = Math.max(...looks.map((look) => (look.at ? now - look.at : 0)));
  const errors = failure ? [failure] : [...new Set(looks.flatMap((look) => look.error ?? []))];
  const isLive = errors.length === 0 && age < STALE;
  const name = site.dlt ?? site.group;
  document.title = `${name}${condition && isLive ? ` · ${condition}` : ""} · resurge`;
  patch(facts, element("strong", {}, name), condition && badge(condition), site.read_only && element("span", { class: "badge" }, "read-only"),
    element("span", { class: `live ${isLive ? "good" : "bad"}` }, isLive ? "live" : failure ? "offline" : `as of ${ago(age)}`));
  const running = jobs.filter((job) => job.stage === "running" || unseen.has(job.id)).map(banner);
  const unindexed = letters.value?.unindexed;
  const note = `The oldest ${number(unindexed ?? 0)} dead letters aren't counted or listed. Plans take them in, as \`resurge dlt\` does.`;
  patch(notices, ...errors.map(problem), ...running, unindexed ? element("p", { class: "faint" }, prose(note)) : null);
}

/** @param {Error} error */
function askForToken(error) {
  if (main.querySelector(".gate")) return;
  const input = element("input", { type: "password", autocomplete: "off", required: true });
  const refusal = element("div", {}, sessionStorage.getItem("token") !== null && problem(error));
  const onsubmit = async (/** @type {Event} */ event) => {
    event.preventDefault();
    keepToken(input.value.trim().replace(/.*token=/, ""));
    await refresh();
    patch(refusal, problem(error));
  };
  [state, view, document.title] = [undefined, undefined, "resurge console"];
  for (const part of [tabs, facts, notices]) patch(part);
  document.querySelector("dialog")?.close();
  main.replaceChildren(element("form", { class: "card stack gate", onsubmit }, heading("This console needs its token"),
    element("p", { class: "faint" }, prose("`resurge console` prints an address that has it. Open that, or paste it here.")),
    element("label", {}, element("span", { class: "label" }, "Token or address"), input), refusal, element("button", { class: "primary" }, "Open")));
  input.focus();
}

/** @param {State} latest */
function take(latest) {
  const ended = (/** @type {State} */ { jobs }) => jobs.flatMap((job) => (job.stage === "ended" ? job.id : []));
  const known = ended(state ?? latest);
  const fresh = ended(latest).filter((id) => !known.includes(id));
  for (const id of fresh) if (!isOnShow(id)) unseen.add(id);
  state = latest;
  drawFrame(latest);
  if (view) view.update?.(latest);
  else route();
  if (fresh.length > 0) view?.reload?.();
}

async function refresh() {
  const own = ++asked;
  const answer = await call("state").catch((/** @type {Error} */ error) => error);
  if (own < answered) return;
  answered = own;
  if (answer instanceof Unauthorized) askForToken(answer);
  else if (!(answer instanceof Error)) take(answer);
  else if (state) drawFrame(state, answer);
  else patch(notices, problem(answer));
}

async function poll() {
  if (!main.querySelector(".gate")) await refresh();
  setTimeout(poll, INTERVAL);
}

/** @param {number} step */
function moveFocus(step) {
  const rows = [.../** @type {NodeListOf<HTMLElement>} */ (main.querySelectorAll("a.lead"))];
  const at = rows.findIndex((link) => link.closest("tr")?.contains(document.activeElement));
  rows[Math.min(Math.max(at + step, 0), rows.length - 1)]?.focus();
}

function focusSearch() {
  if (!document.getElementById("search")) {
    history.pushState(null, "", "#/letters");
    route();
  }
  document.getElementById("search")?.focus();
}

/** @type {Record<string, () => unknown>} */
const SHORTCUTS = {
  ...Object.fromEntries(TABS.map(([href], index) => [index + 1, () => (location.hash = href)])),
  "/": focusSearch,
  j: () => moveFocus(1),
  k: () => moveFocus(-1),
  n: () => document.getElementById("older")?.click(),
  p: () => document.getElementById("newer")?.click(),
};

addEventListener("keydown", (event) => {
  const field = event.target instanceof Element ? event.target.closest("input:not([type=checkbox]), select") : null;
  if (event.ctrlKey || event.metaKey || event.altKey || document.querySelector("dialog[open]")) return;
  if (field && event.key === "Escape") main.querySelector("h1")?.focus();
  else if (field || !Object.hasOwn(SHORTCUTS, event.key)) return;
  else SHORTCUTS[event.key]();
  event.preventDefault();
});

addEventListener("click", ({ target }) => {
  const { request, job, reload } = (target instanceof Element && target.closest("button")?.dataset) || {};
  if (state && request) propose(state, JSON.parse(request), refresh);
  if (state && job) follow(state, Number(job), refresh);
  unseen.delete(Number(job));
  if (reload !== undefined) view?.reload?.();
});

addEventListener("hashchange", () => {
  takeToken();
  if (state) route();
  else void refresh();
});

const brand = element("span", { class: "brand" }, "resurge ", element("span", {}, "console"));
const hints = KEYS.map(([keys, purpose]) => element("span", {}, ...keys.split(" ").map((key) => element("kbd", {}, key)), ` ${purpose}`));
document.body.append(element("header", { class: "top" }, brand, tabs, facts, themeButton()), notices, main, element("footer", { class: "keys faint" }, ...hints));
takeToken();
shareToken(refresh);
void poll();
