// What can be done with a film besides watching it: changing its policies and faults, and sharing it.

import { element } from "../common/dom.js";
import { clock } from "./film.js";

/**
 * @typedef {{ at: string, kind: string, lasts?: string }} Fault
 * @typedef {{ configs: (string | null)[], faults: Fault[] }} Edits
 */

/** @type {[string, string, boolean][]} each kind, its words, and whether it lasts */
const FAULTS = [
  ["outage", "Every call fails", true],
  ["brokers-down", "The brokers are down", true],
  ["freeze", "The first member freezes", true],
  ["kill", "The first member is killed", false],
  ["restart", "The first member restarts", false],
  ["commit-timeout", "A commit times out", false],
  ["fence", "Its producer is fenced", false],
  ["expire-id", "Its transactional id expires", false],
  ["fix", "A fix is deployed", false],
  ["redrive", "Dead letters are redriven", false],
];

/** The longest that a scenario lasts. */
const SECONDS_MAX = 6 * 3600;

const STARTER = '[retry]\nattempts = 10\ninitial = "1s"\nmultiplier = 2.0\njitter = 0.5';

/**
 * Each consumer's policy, which can be changed if there is `apply`.
 * @param {import("./film.js").Film} film
 * @param {Edits} edits
 * @param {(edits: Edits) => void} [apply]
 * @returns {{ node: HTMLElement, edits: () => Edits }} the cards, and the edits with what has been typed into them
 */
export function policies({ runs }, edits, apply) {
  const configs = runs.map((_, place) => edits.configs[place] ?? null);
  const typed = () => ({ ...edits, configs: configs.some((it) => it !== null) ? configs : [] });
  const cards = runs.map(({ title, model, config }, place) => {
    const heading = element("h2", {}, model ? `What “${title}” does` : `The policy of “${title}”`);
    if (model || !apply) {
      const words = model ? element("p", { class: "faint" }, config) : element("pre", {}, config || "# The defaults");
      const onclick = () => apply?.({ ...edits, configs: configs.with(place, STARTER) });
      return element("section", { class: "card policy" }, heading, words, apply && element("button", { type: "button", onclick }, "Put resurge in its place"));
    }
    const text = element("textarea", { rows: Math.max(5, config.split("\n").length + 1), spellcheck: "false", "aria-label": `Policy ${place + 1}`, placeholder: `# The defaults. Write any of resurge.toml, such as:\n${STARTER.split("\n", 3).join("\n")}` }, config);
    text.addEventListener("input", () => (configs[place] = text.value));
    const onsubmit = (/** @type {Event} */ event) => {
      event.preventDefault();
      apply(typed());
    };
    const compare = () => apply({ ...edits, configs: [edits.configs[0] ?? null, text.value] });
    const buttons = [element("button", { class: "primary" }, "Run again"), runs.length === 1 && element("button", { type: "button", onclick: compare }, "Run beside the present one")];
    return element("form", { class: "card policy", onsubmit }, heading, text, element("div", { class: "row" }, ...buttons));
  });
  return { node: element("div", { class: "sides" }, ...cards), edits: typed };
}

/**
 * @param {import("./film.js").Film} film
 * @param {() => Edits} edits
 * @param {(edits: Edits) => void} apply
 * @returns {{ node: HTMLElement, at: HTMLInputElement }} the form, and its time in seconds
 */
export function faults(film, edits, apply) {
  const seconds = (/** @type {number} */ min, /** @type {number} */ value) => element("input", { type: "number", min, max: SECONDS_MAX, step: "any", required: true, value });
  const [at, lasts] = [seconds(0, 0), seconds(0.001, 5)];
  const onchange = () => (lasts.disabled = lasting.hidden = !FAULTS[kind.selectedIndex][2]);
  const kind = element("select", { "aria-label": "Fault", onchange }, ...FAULTS.map(([value, words]) => element("option", { value }, words)));
  const lasting = element("label", {}, "for ", lasts, " s");
  const onsubmit = (/** @type {Event} */ event) => {
    event.preventDefault();
    const millis = (/** @type {HTMLInputElement} */ input) => `${Math.round(1000 * input.valueAsNumber)}ms`;
    apply({ ...edits(), faults: [...edits().faults, { at: millis(at), kind: kind.value, lasts: lasting.hidden ? undefined : millis(lasts) }] });
  };
  const isEdited = edits().faults.length + edits().configs.length > 0;
  const reset = isEdited && element("button", { type: "button", onclick: () => apply({ configs: [], faults: [] }) }, "Undo all changes");
  const form = element("div", { class: "row" }, kind, element("label", {}, "at ", at, " s"), lasting, element("button", { class: "primary" }, "Inject"), reset);
  const listed = film.faults.map(({ at_ms, text }) => element("li", {}, `At ${clock(at_ms)}, ${text}`));
  return { node: element("form", { class: "card policy", onsubmit }, element("h2", {}, "Inject a fault"), form, listed.length > 0 && element("ul", { class: "faint" }, ...listed)), at };
}

/**
 * Shows a link to this moment, and a snippet that plays it inside another page.
 * @param {URL} link
 * @param {string} title
 */
export function share(link, title) {
  const embedded = new URL(link);
  embedded.searchParams.set("embed", "1");
  const frame = element("iframe", { src: embedded.href, title, width: "100%", height: 720, style: "border: 0" });
  const field = (/** @type {string} */ label, /** @type {string} */ value, /** @type {number} */ rows) => {
    const text = element("textarea", { readonly: true, rows, "aria-label": label }, value);
    const onclick = async () => {
      text.select();
      // A page without the clipboard still has the text selected.
      copy.textContent = await navigator.clipboard?.writeText(value).then(() => "Copied", () => undefined) ?? "Press Ctrl+C";
    };
    const copy = element("button", { type: "button", onclick }, "Copy");
    return [element("div", { class: "row" }, element("h3", { class: "spacer" }, label), copy), text];
  };
  const close = element("button", { class: "primary" }, "Close");
  const hint = element("p", { class: "faint" }, "For a page that needs no server, run ", element("code", {}, "resurge simulate NAME --html FILE"), ".");
  const form = element("form", { method: "dialog", class: "policy" }, element("h2", {}, "Share"), ...field("Link", link.href, 2), ...field("Embed", frame.outerHTML, 6), hint, close);
  /** @type {HTMLDialogElement} */
  const dialog = element("dialog", { onclose: () => dialog.remove() }, form);
  document.body.append(dialog);
  dialog.showModal();
}
