// A film as `resurge simulate --json` gives it, and where a run stands at any moment of it.

/**
 * @typedef {{ state: string, attempt: number, deliveries: number, member: number | null, topic: number,
 *   due_ms: number | null, lock_ms: number | null }} Standing
 * @typedef {{ at_ms: number, text: string } & ({ kind: "record", record: number, standing: Standing }
 *   | { kind: "member", member: number, health: string } | { kind: "commit", partition: number, offset: number }
 *   | { kind: "note" })} FilmEvent
 * @typedef {{ title: string, model: string | null, config: string, events: FilmEvent[], lag: number[],
 *   dead_letter_rate: number[], topics: { source: string, retry: string[], dead_letter: string | null },
 *   fates: { is_out_of_order: boolean, ended_ms: number | null }[] }} Run
 * @typedef {{ title: string, summary: string, takeaway: string, length_ms: number, partitions: number,
 *   members: string[], records: { partition: number, offset: number, key: string }[], runs: Run[],
 *   faults: { at_ms: number, lasts_ms: number, text: string }[],
 *   steps: { at_ms: number, title: string, text: string }[] }} Film
 */

/** @type {Record<string, string>} the class that colours each state */
export const TONES = {
  available: "plain",
  acquired: "busy",
  running: "busy",
  waiting: "wait",
  held: "wait",
  parked: "parked",
  handled: "good",
  acknowledged: "good",
  "dead-lettered": "bad",
  archived: "bad",
  skipped: "bad",
};

/** @param {number} millis */
export function clock(millis) {
  if (millis < 99_950) return `${(millis / 1000).toFixed(1)} s`;
  const seconds = Math.round(millis / 1000);
  return `${Math.floor(seconds / 60)}:${String(seconds % 60).padStart(2, "0")} min`;
}

export class Moment {
  /** @param {Run} run */
  constructor(run) {
    this.run = run;
    this.time = 0;
    /** How many events have passed. */
    this.passed = 0;
    /** @type {(Standing & { since_ms: number, locked_ms: number })[]} by record, for those that were produced */
    this.standings = [];
    /** @type {string[]} by member */
    this.health = [];
    /** @type {number[]} by partition */
    this.commits = [];
    /** @type {FilmEvent[]} */
    this.told = [];
  }

  /**
   * @param {number} time
   * @returns {boolean} whether an event lies between this and the last
   */
  seek(time) {
    const { events } = this.run;
    const before = this.passed;
    if (before > 0 && events[before - 1].at_ms > time) Object.assign(this, new Moment(this.run));
    while (this.passed < events.length && events[this.passed].at_ms <= time) this.apply(events[this.passed++]);
    this.time = time;
    return this.passed !== before;
  }

  /** @param {FilmEvent} event */
  apply(event) {
    if (event.text) this.told.push(event);
    if (event.kind === "member") this.health[event.member] = event.health;
    if (event.kind === "commit") this.commits[event.partition] = event.offset;
    if (event.kind !== "record") return;
    const [last, next] = [this.standings[event.record], event.standing];
    const since_ms = last?.due_ms === next.due_ms ? last.since_ms : event.at_ms;
    const locked_ms = last?.lock_ms === next.lock_ms ? last.locked_ms : event.at_ms;
    this.standings[event.record] = { ...next, since_ms, locked_ms };
  }
}
