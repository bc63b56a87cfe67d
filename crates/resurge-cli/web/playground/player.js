// Plays a film: the controls, the narration, and a card for each consumer.

import { element } from "../common/dom.js";
import { clock } from "./film.js";
import { Side } from "./side.js";

const SPEEDS = [0.25, 0.5, 1, 2, 5, 20, 100];

/** A film first plays at the speed that takes about this long, or slower. */
const WATCHING_MS = 40_000;

export class Player {
  /**
   * @param {import("./film.js").Film} film
   * @param {() => void} onRest called whenever it has come to rest at a new time
   */
  constructor(film, onRest) {
    this.film = film;
    this.onRest = onRest;
    this.time = 0;
    this.frame = 0;
    this.narrated = NaN;
    this.sides = film.runs.map((run) => new Side(film, run));
    this.eventTimes = film.runs.flatMap((run) => run.events.filter((event) => event.text).map((event) => event.at_ms)).toSorted((one, other) => one - other);
    this.stepTimes = [0, ...film.steps.map((step) => step.at_ms), film.length_ms];

    const button = (/** @type {string} */ label, /** @type {string} */ title, /** @type {string} */ text, /** @type {() => void} */ onclick) =>
      element("button", { type: "button", "aria-label": label, title: `${label} (${title})`, onclick }, text);
    this.toggle = element("button", { type: "button", class: "primary toggle", title: "Play or pause (space)", onclick: () => this.playOrPause() }, "Play");
    const oninput = () => this.rest(this.scrubber.valueAsNumber);
    /** @type {HTMLInputElement} */
    this.scrubber = element("input", { type: "range", min: 0, max: film.length_ms, step: film.length_ms / 400, "aria-label": "Time", oninput });
    const usual = SPEEDS.find((speed) => film.length_ms / speed <= WATCHING_MS && (speed >= 1 || film.length_ms / speed <= 10_000)) ?? 100;
    this.speed = element("select", { "aria-label": "Speed" }, ...SPEEDS.map((value) => element("option", { value, selected: value === usual }, `${value}×`)));
    this.clock = element("output", { class: "number clock", "aria-live": "off" });
    const controls = element(
      "div",
      { class: "controls" },
      this.toggle,
      button("Previous step", "←", "‹", () => this.jump(this.stepTimes, -1)),
      button("Next step", "→", "›", () => this.jump(this.stepTimes, 1)),
      element("div", { class: "track" }, this.marks(), this.scrubber),
      this.clock,
      this.speed,
    );
    this.narration = element("p", { class: "narration", "aria-live": "polite" });
    const sides = element("div", { class: "sides" }, ...this.sides.map((side) => side.node));
    this.node = element("div", { class: "player" }, element("div", { class: "card deck" }, controls, this.narration), sides);
  }

  marks() {
    const { steps, faults, length_ms } = this.film;
    const percent = (/** @type {number} */ time) => `${(100 * Math.min(time, length_ms)) / length_ms}%`;
    const bands = faults.map(({ at_ms, lasts_ms, text }) => {
      const width = percent(Math.min(lasts_ms, length_ms - at_ms));
      return element("span", { class: "band", title: text, style: `left: ${percent(at_ms)}; width: ${width}` });
    });
    const pins = steps.map(({ at_ms, title }, index) => {
      const attributes = { type: "button", class: "pin", title, "aria-label": `Step ${index + 1}: ${title}`, style: `left: ${percent(at_ms)}` };
      return element("button", { ...attributes, onclick: () => this.rest(at_ms) }, index + 1);
    });
    return element("div", { class: "marks" }, ...bands, ...pins);
  }

  /** The number of the step that is being narrated, from 1; 0 before the first. */
  step() {
    return this.film.steps.findLastIndex((step) => step.at_ms <= this.time) + 1;
  }

  /**
   * @param {number} time
   * @param {boolean} glides
   */
  show(time, glides) {
    const { length_ms, steps } = this.film;
    this.time = Math.min(Math.max(time, 0), length_ms);
    this.scrubber.value = String(this.time);
    this.scrubber.setAttribute("aria-valuetext", clock(this.time));
    this.clock.textContent = `${clock(this.time)} / ${clock(length_ms)}`;
    for (const side of this.sides) side.show(this.time, glides);
    const number = this.step();
    if (number === this.narrated) return;
    this.narrated = number;
    const step = steps[number - 1];
    const words = step
      ? [element("span", { class: "badge busy" }, `Step ${number} of ${steps.length}`), " ", element("strong", {}, `${step.title}.`), " ", step.text]
      : [element("span", { class: "faint" }, "Press play, or step through with the arrow keys.")];
    this.narration.replaceChildren(...words);
  }

  /** @param {number} time */
  rest(time) {
    this.pause();
    this.show(time, true);
    this.onRest();
  }

  /**
   * @param {number[]} times in order
   * @param {1 | -1} direction
   */
  jump(times, direction) {
    const time = direction > 0 ? times.find((it) => it > this.time) : times.findLast((it) => it < this.time);
    this.rest(time ?? this.time);
  }

  pause() {
    cancelAnimationFrame(this.frame);
    this.frame = 0;
    this.toggle.textContent = "Play";
  }

  playOrPause() {
    if (this.frame) return this.rest(this.time);
    if (this.time >= this.film.length_ms) this.show(0, false);
    this.toggle.textContent = "Pause";
    let last = performance.now();
    const advance = () => {
      const now = performance.now();
      // A tab that was hidden goes on where it was.
      const time = this.time + Math.min(now - last, 250) * Number(this.speed.value);
      last = now;
      if (time >= this.film.length_ms) return this.rest(time);
      this.show(time, true);
      this.frame = requestAnimationFrame(advance);
    };
    this.frame = requestAnimationFrame(advance);
  }

  /** @param {KeyboardEvent} event */
  press(event) {
    const target = /** @type {Element} */ (event.target);
    const isTheControls = target.closest(event.key === " " ? "button:not(.pin), summary, input:not([type=range]), select, textarea" : "input, select, textarea, dialog");
    /** @type {Record<string, () => void>} */
    const actions = {
      " ": () => this.playOrPause(),
      ArrowLeft: () => this.jump(this.stepTimes, -1),
      ArrowRight: () => this.jump(this.stepTimes, 1),
      ",": () => this.jump(this.eventTimes, -1),
      ".": () => this.jump(this.eventTimes, 1),
    };
    if (isTheControls || event.altKey || event.ctrlKey || event.metaKey || !Object.hasOwn(actions, event.key)) return;
    event.preventDefault();
    actions[event.key]();
  }
}
