// The page. Its address holds the scenario, the step and the changes; an exported page has its film in it instead.

import { element, themeButton } from "../common/dom.js";
import { Player } from "./player.js";
import { faults, policies, share } from "./tools.js";

/** @type {import("./film.js").Film | null} */
const exported = JSON.parse(document.getElementById("film")?.textContent ?? "null");
const address = new URL(location.href);
const isEmbedded = address.searchParams.has("embed");
const problem = element("pre", { class: "error problem", role: "alert", hidden: true });
const content = element("main");
/** @type {Player | undefined} */
let player;
/** Counts requests, so that only the latest one's answer is shown. */
let requests = 0;

/** @param {Record<string, string | number | false>} changes `false` removes a parameter */
function remember(changes) {
  for (const [name, value] of Object.entries(changes)) {
    if (value === false) address.searchParams.delete(name);
    else address.searchParams.set(name, String(value));
  }
  if (!exported) history.replaceState(null, "", address);
}

/** @param {unknown} error */
function complain(error) {
  problem.textContent = error instanceof TypeError ? "The playground's server doesn't answer. Start it with `resurge playground`." : String(error);
  problem.hidden = false;
}

/**
 * @param {string} path
 * @param {RequestInit} [options]
 */
async function ask(path, options) {
  const response = await fetch(path, options);
  return response.ok ? response.json() : Promise.reject(await response.text());
}

/**
 * @param {import("./film.js").Film} film
 * @param {import("./tools.js").Edits} edits
 */
function present(film, edits) {
  const apply = (/** @type {import("./tools.js").Edits} */ next) => load(scenarios.value, next, true);
  const editor = policies(film, edits, exported ? undefined : apply);
  const injector = exported ? undefined : faults(film, editor.edits, apply);
  const opener = isEmbedded && element("a", { target: "_blank" }, "Open in resurge's playground");
  const shown = new Player(film, () => {
    const isAtStep = film.steps[shown.step() - 1]?.at_ms === shown.time;
    remember({ step: isAtStep && shown.step(), at: !isAtStep && shown.time > 0 && Math.round(shown.time) });
    if (injector) injector.at.value = (shown.time / 1000).toFixed(1);
    const whole = new URL(address);
    whole.searchParams.delete("embed");
    if (opener) opener.href = whole.href;
  });
  player?.pause();
  player = shown;
  document.title = `${film.title} · resurge playground`;
  const heading = element("header", { class: "heading" }, element("div", { class: "row" }, element("h1", { class: "spacer" }, film.title), opener), element("p", { class: "faint" }, film.summary));
  const takeaway = film.takeaway && element("aside", { class: "card takeaway" }, element("h3", {}, "Takeaway"), element("p", {}, film.takeaway));
  const tools = isEmbedded ? [] : [editor.node, injector?.node];
  content.replaceChildren(...[heading, shown.node, takeaway, ...tools].filter((node) => node instanceof Node));
  const step = film.steps[Number(address.searchParams.get("step")) - 1];
  shown.rest(step?.at_ms ?? (Number(address.searchParams.get("at")) || 0));
}

/**
 * @param {string} scenario
 * @param {import("./tools.js").Edits} edits
 * @param {boolean} plays whether to play it from its start
 */
async function load(scenario, edits, plays) {
  const request = ++requests;
  content.ariaBusy = "true";
  try {
    const film = await ask("play", { method: "POST", body: JSON.stringify({ ...edits, scenario }) });
    if (request !== requests) return;
    const isEdited = edits.configs.length + edits.faults.length > 0;
    remember({ scenario, edits: isEdited && JSON.stringify(edits), ...(plays ? { step: false, at: false } : {}) });
    problem.hidden = true;
    present(film, edits);
    if (plays) {
      if (document.activeElement !== scenarios) player?.toggle.focus({ preventScroll: true });
      scrollTo(0, 0);
      player?.playOrPause();
    }
  } catch (error) {
    if (request === requests) complain(error);
  } finally {
    content.ariaBusy = "false";
  }
}

async function start() {
  const unchanged = { configs: [], faults: [] };
  if (exported) return present(exported, unchanged);
  /** @type {{ name: string, title: string }[]} */
  const listed = await ask("scenarios");
  scenarios.append(...listed.map(({ name, title }) => element("option", { value: name }, title)));
  const name = address.searchParams.get("scenario") ?? listed[0].name;
  scenarios.value = name;
  await load(name, { ...unchanged, ...JSON.parse(address.searchParams.get("edits") ?? "{}") }, false);
}

/** @type {HTMLSelectElement} */
const scenarios = element("select", { "aria-label": "Scenario", hidden: Boolean(exported), onchange: () => load(scenarios.value, { configs: [], faults: [] }, true) });
const brand = element("span", { class: "brand" }, "resurge ", element("span", {}, "playground"));
const shareMoment = () => {
  player?.rest(player.time);
  share(address, player?.film.title ?? "resurge");
};
const sharer = element("button", { type: "button", onclick: shareMoment }, "Share");
const bar = element("header", { class: "top", hidden: isEmbedded }, brand, scenarios, element("span", { class: "spacer" }), sharer, themeButton());
document.body.classList.toggle("embedded", isEmbedded);
document.body.append(bar, content, problem);
document.addEventListener("keydown", (event) => player?.press(event));
start().catch(complain);
