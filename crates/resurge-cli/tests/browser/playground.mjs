// Arguments: the playground's address, the text of the hostile scenario, and the directory of the exported pages.

import assert from "node:assert/strict";
import { writeFileSync } from "node:fs";
import { pathToFileURL } from "node:url";
import { withPage } from "./browser.mjs";

const [url, hostile, dir] = process.argv.slice(2);
const pill = `${url}?scenario=share-poison-pill`;
const done = ["key b: acknowledged, delivery count 1", "key c: acknowledged, delivery count 1"];
const STEPS = [
  ["0.0 s", "Idle", []],
  ["1.3 s", "Redelivered", ["key poison: running, delivery count 2", ...done]],
  ["2.3 s", "At the cap", ["key poison: running, delivery count 3", ...done]],
  ["3.8 s", "Archived", ["key poison: archived, delivery count 3", ...done]],
];

async function assertStep(page, number) {
  const [time, title, cells] = STEPS[number - 1];
  await page.getByText(`Step ${number} of 4`).waitFor();
  assert.equal(await page.locator(".clock").textContent(), `${time} / 4.0 s`);
  assert.equal(await page.locator(".narration strong").textContent(), `${title}.`);
  assert.deepEqual(await page.locator(".cell:visible").evaluateAll((all) => all.map((cell) => cell.title)), cells);
}

async function assertPlaysToItsEnd(page) {
  await page.getByLabel("Speed").selectOption("5");
  await page.getByRole("button", { name: "Play" }).click();
  await page.getByText("4.0 s / 4.0 s").waitFor();
  assert.deepEqual(await page.locator(".totals .badge").allTextContents(), ["2 acknowledged", "1 archived"]);
}

async function totalsAtTheEnd(page) {
  await page.locator("main[aria-busy=false]").waitFor();
  await page.getByRole("slider").press("End");
  return page.locator(".totals").evaluateAll((all) => all.map((side) => [...side.children].map((badge) => badge.textContent).join()));
}

await withPage(async (page) => {
  await page.goto(pill);
  for (const number of [1, 2, 3, 4]) {
    await assertStep(page, number);
    assert.match(page.url(), new RegExp(`step=${number}`));
    if (number === 2) assert.match(await page.locator(".token").textContent(), /0@0 poison.*delivery 2 · lock 1\.0 s/);
    await page.keyboard.press("ArrowRight");
  }
  await page.getByText("a model of an unprotected consumer").waitFor();
  await assertPlaysToItsEnd(page);

  await page.goto(`${pill}&step=3`);
  await assertStep(page, 3);
  await page.getByRole("button", { name: "Share" }).click();
  const snippet = await page.getByLabel("Embed").inputValue();
  writeFileSync(`${dir}/served.html`, snippet);
  await page.goto(pathToFileURL(`${dir}/served.html`).href);
  await assertStep(page.frameLocator("iframe"), 3);
  assert.equal(await page.frameLocator("iframe").getByLabel("Scenario").isVisible(), false);

  await page.goto(`${url}?scenario=blip`);
  await page.getByLabel("Policy 1").fill("[retry]\natempts = 1");
  await page.getByRole("button", { name: "Run again" }).click();
  assert.match(await page.getByRole("alert").textContent(), /unknown key `atempts`/);
  await page.getByLabel("Policy 1").fill("[retry]\nattempts = 1");
  await page.getByRole("button", { name: "Run beside" }).click();
  assert.deepEqual(await totalsAtTheEnd(page), ["4 handled", "3 handled,1 dead-lettered"]);
  await page.getByLabel("Fault", { exact: true }).selectOption("redrive");
  await page.getByRole("spinbutton").first().fill("2");
  await page.getByRole("button", { name: "Inject" }).click();
  assert.deepEqual(await totalsAtTheEnd(page), ["4 handled", "4 handled"]);
  await page.reload();
  await page.getByText("At 2.0 s, an operator redrives").waitFor();

  for (const address of [`${url}?scenario=hostile.toml&step=1`, `${pathToFileURL(`${dir}/hostile.html`).href}?step=1`]) {
    await page.goto(address);
    assert.equal(await page.locator("h1").textContent(), hostile);
    for (const part of [".narration", ".token", ".zone .name >> nth=0", ".side h2", ".takeaway", ".events"]) {
      assert.ok((await page.locator(part).textContent()).includes(hostile), part);
    }
    assert.equal(await page.locator("img").count(), 0);
  }

  await page.context().setOffline(true);
  writeFileSync(`${dir}/exported.html`, '<iframe src="pill.html?step=2" width="900" height="700"></iframe>');
  await page.goto(pathToFileURL(`${dir}/exported.html`).href);
  await assertStep(page.frameLocator("iframe"), 2);
  await assertPlaysToItsEnd(page.frameLocator("iframe"));
});
