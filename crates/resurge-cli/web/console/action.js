// The dialog of a change: its options, its plan, and then its progress. Only the id of the plan on show is ever executed.

import { element } from "../common/dom.js";
import { call, sleep } from "./api.js";
import { capital, counted, number } from "./format.js";
import { patch, problem, progress, prose } from "./parts.js";

/** @typedef {import("./api.js").Job} Job */
/** @typedef {import("./api.js").State} State */
/** @typedef {{ action: "pause" | "resume" | "retry-now" | "skip" | "redrive" | "discard", position?: string, filter?: import("./api.js").Filter }} Request */

const CAUSES_LISTED = 4;

/** Typing goes on for this many milliseconds before it is planned for. */
const TYPING = 400;

/**
 * @param {string} label
 * @param {HTMLElement} control
 */
function labelled(label, control) {
  return element("label", {}, element("span", { class: "label" }, label), control);
}

/**
 * @param {State} state
 * @param {Request} request
 */
function optionFields({ site, status }, { action, filter }) {
  const input = (/** @type {string} */ label, /** @type {string} */ name, /** @type {string} */ placeholder) =>
    labelled(label, element("input", { name, placeholder, autocomplete: "off", spellcheck: "false" }));
  const partitions = status.value?.lag === null ? [] : (status.value?.partitions ?? []).filter((it) => site.topics.includes(it.topic));
  const scopes = [...(site.topics.length > 1 ? site.topics : []), ...partitions.map((it) => `${it.topic}/${it.partition}`)];
  const scope = labelled("Where", element("select", { name: "scope" }, element("option", { value: "" }, "The whole group"), ...scopes.map((it) => element("option", {}, it))));
  const isMany = !filter?.position;
  const limit = isMany && input("At most", "limit", "all");
  const to = input("To the topic", "to", site.group ? "this group alone" : "its name");
  return {
    pause: [scope, input("For", "lasts", "until resumed, or 30m")],
    resume: [scope],
    redrive: [limit, isMany && input("Rate", "rate", "no limit, or 50/s"), to],
    discard: [limit],
    "retry-now": [],
    skip: [],
  }[action];
}

/** @param {HTMLFormElement} form */
function readOptions(form) {
  const { scope, ...rest } = Object.fromEntries([...new FormData(form)].map(([name, value]) => [name, String(value).trim()]).filter(([, value]) => value));
  const [topic, partition] = scope?.split("/") ?? [];
  return { ...rest, topic, partition: partition && Number(partition) };
}

/** @param {Job} job */
function planParts({ plan }) {
  if (!plan) return [];
  const { title, effects, selected } = plan;
  const causes = selected?.causes.slice(0, CAUSES_LISTED) ?? [];
  const rest = (selected?.total ?? 0) - causes.reduce((sum, cause) => sum + cause.total, 0);
  const rows = causes.flatMap(({ total, error, message }) =>
    [element("dt", { class: "number" }, number(total)), element("dd", {}, element("strong", {}, error), " ", element("span", { class: "faint" }, message))]);
  const nothing = "None is selected. Only those that wait for an operator are taken, unless the list is filtered by another state.";
  return [
    element("h3", { class: "plan-title" }, capital(title)),
    rows.length > 0 && element("dl", { class: "selected" }, ...rows),
    rest > 0 && element("p", { class: "faint" }, `and ${counted(rest, "dead letter")} of other causes`),
    element("ul", {}, ...(selected?.total === 0 && effects.length === 0 ? [nothing] : effects).map((effect) => element("li", {}, prose(effect)))),
  ];
}

/** @param {Job} job */
function outcomeParts({ stage, progress: step, report, error }) {
  if (stage === "planning") return [progress(step, "Making the plan")];
  if (stage === "running") return [progress(step, "Carrying it out")];
  return [report && element("p", { class: `outcome ${report.problem ? "wait" : "good"}` }, report.text), report?.problem && problem(report.problem), error && problem(error)];
}

class Dialog {
  /** @type {Job | undefined} the one on show */
  job;
  /** Counts the plans that were asked for, so that a late answer about an earlier one is dropped. */
  turn = 0;

  /**
   * @param {State} state
   * @param {string} verb
   * @param {() => void} onChange called when it has begun to change something, and when it has ended
   */
  constructor(state, verb, onChange) {
    this.onChange = onChange;
    this.options = element("form", { class: "options", onsubmit: (event) => event.preventDefault() });
    this.plan = element("div", { class: "plan" });
    this.outcome = element("div", { class: "stack", role: "status" });
    this.reason = element("input", { maxlength: 250, placeholder: `stored with ${state.site.user} and the time`, autocomplete: "off", autofocus: true });
    this.confirm = element("button", { class: "primary", disabled: true }, verb);
    this.stop = element("button", { type: "button", hidden: true, onclick: () => this.ask("stop") }, "Stop");
    this.close = element("button", { type: "button", onclick: () => this.node.close() }, "Cancel");
    const onsubmit = (/** @type {Event} */ event) => {
      event.preventDefault();
      if (!this.confirm.disabled) void this.execute();
    };
    this.why = labelled("Reason", this.reason);
    // The Enter that has opened the dialog may still be held, and a second click must not land on Stop.
    const onkeydown = (/** @type {KeyboardEvent} */ event) => event.repeat && event.key === "Enter" && event.preventDefault();
    const buttons = element("div", { class: "row buttons" }, this.stop, this.close, this.confirm);
    const decision = element("form", { class: "stack", onsubmit, onkeydown }, this.why, buttons);
    this.scope = element("p", { class: "faint" });
    const title = element("div", {}, element("h2", { id: "dialog-title" }, verb), this.scope);
    const onclose = () => {
      this.abandon();
      this.node.remove();
    };
    this.node = element("dialog", { "aria-labelledby": "dialog-title", onclose }, element("div", { class: "stack" }, title, this.options, this.plan, this.outcome, decision));
    document.body.append(this.node);
    this.node.showModal();
  }

  /** Gives up the plan on show, unless it is being carried out. */
  abandon() {
    if (this.job && !this.job.audit && !this.why.hidden) call("stop", { id: this.job.id }).catch(() => {});
    [this.job, this.confirm.disabled] = [undefined, true];
    this.turn += 1;
  }

  /**
   * @param {Request} request
   * @param {number} delay
   */
  async replan(request, delay) {
    this.abandon();
    const turn = this.turn;
    patch(this.plan);
    patch(this.outcome, progress(null, "Making the plan"));
    await sleep(delay);
    if (turn === this.turn) await this.ask("plan", { ...request, ...readOptions(this.options) });
  }

  async execute() {
    this.turn += 1;
    // From here on a closed dialog must not stop it.
    [this.confirm.disabled, this.why.hidden] = [true, true];
    await this.ask("execute", { id: this.job?.id, reason: this.reason.value.trim() || null });
  }

  /**
   * Makes a request about the job, and follows that until it ends or waits for the operator.
   * @param {string} route
   * @param {object} request
   */
  async ask(route, request = { id: this.job?.id }) {
    const turn = ++this.turn;
    try {
      /** @type {Job} */
      const job = await call(route, request);
      if (turn !== this.turn) return void (route === "plan" && (await call("stop", { id: job.id })));
      this.show(job);
      if (job.audit && (route === "execute" || job.stage === "ended")) this.onChange();
      if (job.stage !== "planning" && job.stage !== "running") return;
      await sleep(job.stage === "planning" ? 60 : 200);
      if (turn === this.turn) await this.ask("job");
    } catch (error) {
      if (turn === this.turn) patch(this.outcome, problem(error));
    }
  }

  /** @param {Job} job */
  show(job) {
    const [isExecuted, hadStop] = [job.audit !== null, document.activeElement === this.stop];
    const isNewlyExecuted = isExecuted && !this.confirm.hidden;
    this.job = job;
    this.node.dataset.shown = String(job.id);
    patch(this.plan, ...planParts(job));
    patch(this.outcome, ...outcomeParts(job));
    this.confirm.disabled = job.stage !== "planned" || job.plan?.selected?.total === 0;
    for (const part of [this.options, this.why, this.confirm]) part.hidden = isExecuted;
    this.stop.hidden = !(job.stage === "running" && job.plan?.title.startsWith("redrive"));
    this.close.textContent = isExecuted ? (job.stage === "running" ? "Leave it running" : "Close") : "Cancel";
    if (isNewlyExecuted || (hadStop && this.stop.hidden)) this.close.focus();
  }
}

/**
 * @param {State} state
 * @param {Request} request
 * @param {() => void} onChange
 */
export function propose(state, request, onChange) {
  const dialog = new Dialog(state, capital(request.action.replace("-", " ")), onChange);
  const conditions = Object.entries(request.filter ?? {}).map(([name, value]) => `${name === "grep" ? "text" : name} ${value}`);
  dialog.scope.textContent = conditions.length > 0 ? `With ${conditions.join(", ")}` : "";
  dialog.confirm.classList.toggle("danger", request.action === "discard" || request.action === "skip");
  patch(dialog.options, ...optionFields(state, request));
  dialog.options.addEventListener("input", () => dialog.replan(request, TYPING));
  void dialog.replan(request, 0);
}

/** @param {number} id */
export function isOnShow(id) {
  return document.querySelector(`dialog[open][data-shown="${id}"]`) !== null;
}

/**
 * Shows a change that is being carried out, or has been.
 * @param {State} state
 * @param {number} id
 * @param {() => void} onChange
 */
export function follow(state, id, onChange) {
  const title = state.jobs.find((job) => job.id === id)?.title ?? "";
  void new Dialog(state, capital(title.split(" ")[0]), onChange).ask("job", { id });
}
