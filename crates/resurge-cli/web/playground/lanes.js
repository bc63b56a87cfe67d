// Each record's life as a lane across the film, uncovered as time passes.

import { element, shape } from "../common/dom.js";
import { TONES } from "./film.js";

/** More records than this would make lanes thinner than a pixel. */
const LANES_MAX = 150;
const SPANS_MAX = 4000;
const WIDTH = 1000;

export class Lanes {
  /**
   * @param {import("./film.js").Film} film
   * @param {import("./film.js").Run} run
   */
  constructor({ records, length_ms }, { events }) {
    const count = Math.min(records.length, LANES_MAX);
    const place = (/** @type {number} */ time) => (WIDTH * time) / length_ms;
    /** @type {{ lane: number, state: string, from: number, to: number }[]} */
    const spans = [];
    /** @type {typeof spans} */
    const open = [];
    for (const event of events) {
      if (event.kind !== "record" || event.record >= count || open[event.record]?.state === event.standing.state) continue;
      if (open[event.record]?.state === "handled" && event.standing.state === "acknowledged") continue;
      if (open[event.record]) open[event.record].to = event.at_ms;
      open[event.record] = { lane: event.record, state: event.standing.state, from: event.at_ms, to: length_ms };
      spans.push(open[event.record]);
    }
    const bars = spans.slice(0, SPANS_MAX).map(({ lane, state, from, to }) => {
      const isEnd = ["good", "bad"].includes(TONES[state]);
      const height = count > 30 ? 1 : isEnd || state === "running" ? 0.8 : 0.3;
      const width = isEnd ? 7 : Math.max(place(to - from) - (state === "running" ? 1.5 : 0), state === "running" ? 2 : 0);
      return shape("rect", { class: TONES[state], x: place(from), width, y: lane + (1 - height) / 2, height });
    });
    this.curtain = shape("rect", { class: "curtain", y: 0, height: count, width: WIDTH + 8 });
    const box = { viewBox: `0 0 ${WIDTH + 8} ${count}`, preserveAspectRatio: "none", height: Math.min(14 * count, 150) };
    const plot = shape("svg", { ...box, role: "img", "aria-label": "Each record's calls and waits over time" }, ...bars, this.curtain);
    const isCut = count < records.length || spans.length > SPANS_MAX;
    this.node = element("div", { class: "lanes" }, element("h3", {}, isCut ? "The first records over time" : "Each record over time"), plot);
  }

  /** @param {number} part how much of the film has passed, from 0 to 1 */
  show(part) {
    this.curtain.setAttribute("x", String(WIDTH * part + (part < 1 ? 0 : 8)));
  }
}
