// A small chart of one series over time.

import { element, shape } from "./dom.js";

export class Chart {
  /**
   * @param {string} title
   * @param {string} tone a class of base.css that sets its colour, such as `bad`
   */
  constructor(title, tone) {
    this.title = title;
    this.value = element("strong", { class: "number" });
    this.area = shape("path", { class: "area" });
    this.line = shape("path", { class: "line" });
    this.cursor = shape("line", { class: "cursor", y1: 0, y2: 100, visibility: "hidden" });
    this.plot = shape("svg", { viewBox: "0 0 100 100", preserveAspectRatio: "none", role: "img" }, this.area, this.line, this.cursor);
    this.footer = element("footer");
    const caption = element("figcaption", {}, element("span", { class: "label" }, title), this.value);
    this.node = element("figure", { class: `chart ${tone}` }, caption, this.plot, this.footer);
  }

  /**
   * @param {number[]} values evenly spaced in time
   * @param {[string, string]} ends what the first and the last are labelled
   * @param {number} [top] the least height of the scale, by which charts side by side agree
   */
  draw(values, [first, last], top = 1) {
    const peak = values.reduce((most, value) => Math.max(most, value), 0);
    const [width, height] = [Math.max(values.length - 1, 1), Math.max(peak, top)];
    const points = values.map((value, index) => `${(100 * index) / width},${100 - (96 * value) / height}`).join("L");
    this.line.setAttribute("d", points && `M${points}`);
    this.area.setAttribute("d", points && `M0,100L${points}V100Z`);
    const summary = `peak ${peak.toLocaleString("en", { maximumFractionDigits: 1 })}`;
    this.plot.setAttribute("aria-label", `${this.title}: ${summary}`);
    this.footer.replaceChildren(...[first, summary, last].map((text) => element("span", {}, text)));
  }

  /**
   * @param {string} value what the caption shows
   * @param {number} [place] where to draw a cursor, from 0 to 1
   */
  point(value, place) {
    this.value.textContent = value;
    this.cursor.setAttribute("visibility", place === undefined ? "hidden" : "visible");
    for (const end of ["x1", "x2"]) this.cursor.setAttribute(end, String(100 * (place ?? 0)));
  }
}
