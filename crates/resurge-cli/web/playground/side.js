// One consumer's card: its totals, its stage, its lanes, its charts and its latest events.

import { Chart } from "../common/chart.js";
import { element } from "../common/dom.js";
import { Moment, TONES, clock } from "./film.js";
import { Lanes } from "./lanes.js";
import { Stage } from "./stage.js";

const EVENTS_SHOWN = 4;

export class Side {
  /**
   * @param {import("./film.js").Film} film
   * @param {import("./film.js").Run} run
   */
  constructor(film, run) {
    this.film = film;
    this.moment = new Moment(run);
    this.stage = new Stage(film, run);
    this.lanes = new Lanes(film, run);
    this.totals = element("div", { class: "row totals" });
    this.events = element("ol", { class: "events", "aria-label": "The latest events" });
    this.charts = /** @type {const} */ ([["Lag", "wait", "lag"], ["Dead letters a second", "bad", "dead_letter_rate"]]).map(([title, tone, series]) => {
      const chart = new Chart(title, tone);
      chart.draw(run[series], ["0 s", clock(film.length_ms)], Math.max(1, ...film.runs.flatMap((it) => it[series])));
      return { chart, values: run[series] };
    });
    const kind = element("span", { class: run.model ? "badge" : "badge busy" }, run.model ? "a model of an unprotected consumer" : "the resurge engine");
    const header = element("header", { class: "row" }, element("h2", {}, run.title), kind);
    const charts = element("div", { class: "charts" }, ...this.charts.map(({ chart }) => chart.node));
    this.node = element("section", { class: "card side" }, header, this.totals, this.stage.node, this.lanes.node, charts, this.events);
    this.arrange(false);
  }

  /**
   * @param {number} time
   * @param {boolean} glides
   */
  show(time, glides) {
    if (this.moment.seek(time)) this.arrange(glides);
    const part = time / this.film.length_ms;
    this.stage.tick(this.moment);
    this.lanes.show(part);
    for (const { chart, values } of this.charts) {
      chart.point(values[Math.floor(part * (values.length - 1))].toLocaleString("en", { maximumFractionDigits: 1 }), part);
    }
  }

  /** @param {boolean} glides */
  arrange(glides) {
    const { standings, told, run, time } = this.moment;
    this.stage.arrange(this.moment, glides);
    const counts = Object.entries(TONES).map(([state, tone]) => ({ state, tone, count: standings.filter((it) => it.state === state).length }));
    const overtakers = run.fates.filter((fate) => fate.is_out_of_order && (fate.ended_ms ?? Infinity) <= time);
    const shown = [...counts, { state: "out of order", tone: "bad", count: overtakers.length }].filter(({ count }) => count > 0);
    const badges = shown.map(({ state, tone, count }) => element("span", { class: `badge ${tone}` }, `${count} ${state}`));
    this.totals.replaceChildren(...(badges.length > 0 ? badges : [element("span", { class: "badge" }, "idle")]));
    const line = (/** @type {import("./film.js").FilmEvent} */ { at_ms, text }) =>
      element("li", { title: text }, element("span", { class: "faint number" }, clock(at_ms)), element("span", {}, text));
    this.events.replaceChildren(...told.slice(-EVENTS_SHOWN).map(line));
  }
}
