// A read-only console with one dead letter, opened without its token.

import assert from "node:assert/strict";

import { sees, url, withConsole } from "./console.mjs";

await withConsole(async (page) => {
  const [main, token] = [page.getByRole("main"), page.getByLabel("Token or address")];
  await page.goto(url.replace(/#.*/, "#/causes"));
  await token.fill("a-guess");
  await page.keyboard.press("Enter");
  await sees(main, "The token is missing or wrong");
  assert.equal(await page.getByRole("link").count(), 0);

  await token.fill(url);
  await page.keyboard.press("Enter");
  await sees(page.getByRole("banner"), "read-only");
  const changes = main.getByRole("button", { name: /…$/ });
  for (const [keys, text] of [[[], "Dead letters by cause"], [["1"], "Partitions"], [["3"], "1–1 of 1"], [["j", "Enter"], "History"]]) {
    for (const key of keys) await page.keyboard.press(key);
    await sees(main, text);
    assert.equal(await changes.count(), 0);
  }

  const [tab] = await Promise.all([page.context().waitForEvent("page"), page.evaluate(() => open(location.href, "_blank", "noopener"))]);
  await sees(tab, "History");
});
