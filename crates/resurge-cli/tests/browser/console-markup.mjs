// The group holds one record, each part of which is markup that names the part.

import assert from "node:assert/strict";

import { argument, assertFits, confirm, sees, url, withConsole } from "./console.mjs";

const markup = (part) => argument.replace("PART", part);

// The policy would hide a mistake by stopping its script, so the page must do without.
const options = { bypassCSP: true, viewport: { width: 390, height: 800 } };

await withConsole(async (page) => {
  const [main, dialog] = [page.getByRole("main"), page.getByRole("dialog")];
  const press = (name) => main.getByRole("button", { name }).click();
  const showsAsText = async (scope, ...parts) => {
    for (const part of parts) await sees(scope, markup(part));
    assert.equal(await page.locator("body script, body img").count(), 0);
    await assertFits(page);
  };
  const record = ["key", "value", "name", "header"];

  await page.goto(url);
  await showsAsText(page.getByRole("region", { name: "Records that hold up their keys" }), "error");
  await press("Retry all now");
  await confirm(page, "Retry all that waits in the whole group now", markup("reason"), "Done.");
  await press("Pause");
  await dialog.getByLabel("For").fill("30m");
  await confirm(page, /Pause the whole group until/, markup("reason"), "Done.");
  await main.getByRole("heading", { name: /is paused$/ }).waitFor();
  await showsAsText(page.getByRole("region", { name: "Latest changes" }), "reason");
  await press("Resume");
  await confirm(page, "Resume the whole group", markup("reason"), "Done.");

  await main.getByRole("link", { name: /\/0@0$/ }).click();
  await showsAsText(main, ...record);
  await press("Skip");
  await sees(dialog, "with the reason operator");
  await showsAsText(dialog);
  await confirm(page, /^Skip .*\/0@0$/, markup("reason"), "Done.");

  await page.keyboard.press("1");
  await showsAsText(page.getByRole("region", { name: "Dead letters" }), "error", "message");
  await page.keyboard.press("2");
  await main.getByRole("heading", { name: "Dead letters by cause" }).waitFor();
  await showsAsText(main, "error", "message");
  await page.keyboard.press("/");
  await page.keyboard.insertText(markup("value"));
  await page.keyboard.press("Enter");
  await sees(main, "1 found");
  await showsAsText(page.getByRole("table"), "key", "value", "error", "message");
  await press("Discard matching");
  await showsAsText(dialog, "value", "error", "message");
  await confirm(page, "Discard 1 dead letter", markup("reason"), "Discarded 1.");

  await main.getByRole("link", { name: "0@0" }).click();
  await showsAsText(main, ...record, "error", "message", "reason");
  await main.getByRole("link", { name: "All with this key" }).click();
  await sees(main, "1 found");
  assert.equal(await page.getByRole("searchbox").inputValue(), markup("key"));
}, options);
