// Numbers, times and JSON as text.

/** @param {number} count */
export function number(count) {
  return count.toLocaleString("en");
}

/**
 * @param {number} count
 * @param {string} noun
 */
export function counted(count, noun) {
  return `${number(count)} ${noun}${count === 1 ? "" : "s"}`;
}

/** @param {number} millis */
export function utc(millis) {
  const date = new Date(millis);
  return millis < 0 || Number.isNaN(date.getTime()) ? "no time" : date.toISOString().replace("T", " ").replace(/\.\d+Z/, " UTC");
}

/** @param {number} elapsed in milliseconds */
export function ago(elapsed) {
  const seconds = Math.max(Math.floor(elapsed / 1000), 0);
  if (seconds === 0) return "just now";
  if (seconds < 60) return `${seconds} s ago`;
  if (seconds < 3600) return `${Math.floor(seconds / 60)} min ago`;
  return seconds < 172_800 ? `${Math.floor(seconds / 3600)} h ago` : `${number(Math.floor(seconds / 86_400))} days ago`;
}

/** @param {string} text */
export function capital(text) {
  return text.charAt(0).toUpperCase() + text.slice(1);
}

/**
 * Changes only the white space, since parsing and printing would round large numbers and drop repeated keys.
 * @param {string} text
 * @returns {string | null} null if it is no JSON object or array
 */
export function indentJson(text) {
  try {
    if (typeof JSON.parse(text) !== "object") return null;
  } catch {
    return null;
  }
  let depth = 0;
  const line = () => `\n${"  ".repeat(Math.min(depth, 20))}`;
  return text.replace(/"(?:[^"\\]|\\.)*"|\{\s*\}|\[\s*\]|\s+|[{}[\],:]/g, (token) => {
    if (token === "{" || token === "[") depth += 1;
    if (token === "}" || token === "]") depth -= 1;
    if (token === "{" || token === "[" || token === ",") return token + line();
    if (token === "}" || token === "]") return line() + token;
    return token === ":" ? ": " : token.trim();
  });
}
