// What the console's scripts share. Each gets the printed address, and one argument of its own.

import assert from "node:assert/strict";

import { withPage } from "./browser.mjs";

export const [url, argument] = process.argv.slice(2);

/** Also fails the script if the page breaks its own content security policy. */
export function withConsole(run, options) {
  return withPage(async (page) => {
    const breaches = [];
    page.on("console", (message) => /Content Security Policy|TrustedHTML/.test(message.text()) && breaches.push(message.text()));
    await run(page);
    assert.deepEqual(breaches, []);
  }, options);
}

export function sees(scope, text) {
  return scope.getByText(text).first().waitFor();
}

/** Waits for the plan, gives a reason and confirms by keyboard, and waits for the outcome. */
export async function confirm(page, plan, reason, outcome) {
  const dialog = page.getByRole("dialog");
  await dialog.getByRole("heading", { name: plan }).waitFor();
  await dialog.getByLabel("Reason").fill(reason);
  await page.keyboard.press("Enter");
  await sees(dialog, outcome);
  await page.keyboard.press("Escape");
  await dialog.waitFor({ state: "detached" });
}

export async function assertFits(page) {
  assert.equal(await page.evaluate(() => document.documentElement.scrollWidth - document.documentElement.clientWidth), 0);
}
