// Talks to the server, and says what its answers hold.

/** @typedef {{ by: string, at: number, reason: string | null }} Audit */
/** @typedef {{ doing: string, done: number, total: number }} Step */
/** @typedef {{ total: number, open: number, redriven: number, failed_again: number, discarded: number }} Tally */
/** @typedef {Tally & { id: string, error: string, message: string, first_seen: number, last_seen: number, trend: string, last_hour: number[] }} Cause */
/** @typedef {Tally & { causes: Cause[], ungrouped: number }} Summary */
/** @typedef {{ position: string | null, attempts: number, reason: string, error: string | null }} Delayed */
/** @typedef {{ state: string, cause: string | null, lag: number | null, waiting: number, parked: number, held: number }} Standing */
/** @typedef {Standing & { topic: string, partition: number, member: string | null, delayed: Delayed[] }} Partition */
/** @typedef {Audit & { title: string }} Order */
/** @typedef {Standing & { group: string, members: string[], notes: string[], next: [string, string][], pauses: Order[], orders: Order[], partitions: Partition[] }} Status */
/** @typedef {{ text: string, problem: string | null }} Report */
/** @typedef {{ id: number, stage: "planning" | "planned" | "running" | "ended", progress: Step | null, report: Report | null, error: string | null }} Work */
/** @typedef {{ title: string, effects: string[], selected: Summary | null }} Plan */
/** @typedef {Work & { plan: Plan | null, audit: Audit | null }} Job */
/** @typedef {{ group: string | null, topics: string[], dlt: string | null, read_only: boolean, user: string }} Site */
/**
 * @template T
 * @typedef {{ value: T | null, at: number, error: string | null }} Look
 */
/**
 * @typedef {object} State
 * @property {Site} site
 * @property {number} now
 * @property {Look<Status>} status
 * @property {[number, number, number][]} history the time, the lag, and how many are delayed
 * @property {Look<Summary & { arrivals: number[], unindexed: number }>} letters
 * @property {Step | null} reading
 * @property {(Work & { title: string, audit: Audit })[]} jobs
 */
/** @typedef {Record<string, string>} Filter the `dlt` commands' options, by name */

export class Unauthorized extends Error {}

const tabs = new BroadcastChannel("token");
const tell = tabs.postMessage.bind(tabs);

/** @param {string} token */
export function keepToken(token) {
  sessionStorage.setItem("token", token);
}

/**
 * Gets the token from any other tab that has it, so that a link can be opened in a new one.
 * @param {() => void} onShared
 */
export function shareToken(onShared) {
  tabs.addEventListener("message", ({ data }) => {
    const own = sessionStorage.getItem("token");
    if (data === null && own) tell(own);
    if (data !== null && !own) {
      keepToken(data);
      onShared();
    }
  });
  if (!sessionStorage.getItem("token")) tell(null);
}

/**
 * Spells out the characters that are invisible, or that reorder the text around them.
 * @param {string} _key
 * @param {unknown} value
 */
function spellOut(_key, value) {
  if (typeof value !== "string") return value;
  return value.replace(/(?![\n\t]|\r\n)[\p{Cc}\u2028-\u202e\u2066-\u2069]/gu, (letter) => `\\u{${letter.charCodeAt(0).toString(16)}}`);
}

/**
 * @param {string} route
 * @param {object} request
 * @param {AbortSignal} [signal]
 * @returns {Promise<any>}
 */
export async function call(route, request = {}, signal) {
  const headers = { authorization: `Bearer ${encodeURIComponent(sessionStorage.getItem("token") ?? "")}` };
  const response = await fetch(`/api/${route}`, { method: "POST", headers, body: JSON.stringify(request), signal }).catch(() => {
    throw new Error("the console doesn't answer; check that `resurge console` still runs");
  });
  const text = await response.text();
  const answer = response.headers.get("content-type") === "application/json" ? JSON.parse(text, spellOut) : { error: text };
  if (response.ok) return answer;
  throw new (response.status === 401 ? Unauthorized : Error)(answer.error);
}

/** @param {number} millis */
export function sleep(millis) {
  return new Promise((resolve) => setTimeout(resolve, millis));
}
