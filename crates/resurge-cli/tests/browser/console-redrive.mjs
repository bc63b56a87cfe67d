// Of 121 dead letters, those with even numbers have no price and the others are void.

import assert from "node:assert/strict";

import { confirm, sees, url, withConsole } from "./console.mjs";

await withConsole(async (page) => {
  const [main, dialog, rows] = [page.getByRole("main"), page.getByRole("dialog"), page.locator("tbody tr")];
  await page.goto(url);
  await sees(main, "All causes of 121 dead letters");
  assert.doesNotMatch(page.url(), /token/);
  await page.getByRole("img", { name: /^Lag: peak/ }).waitFor();
  await page.getByRole("img", { name: /^Dead letters a minute: peak [1-9]/ }).waitFor();

  await page.keyboard.press("3");
  await sees(main, "1–50 of 121");
  await page.keyboard.press("n");
  await sees(main, "51–100 of 121");
  await page.keyboard.press("n");
  await sees(main, "101–121 of 121");
  assert.equal(await rows.count(), 21);
  await page.keyboard.press("p");
  await sees(main, "51–100 of 121");

  await page.keyboard.press("/");
  await page.keyboard.type("order 42 ");
  await page.keyboard.press("Enter");
  await sees(main, "1 found");
  for (const key of ["Escape", "j", "Enter"]) await page.keyboard.press(key);
  await sees(page.getByRole("region", { name: "Error" }), "order 42 has no price");
  const letter = page.url();

  await page.keyboard.press("2");
  const noPrice = rows.filter({ hasText: "order # has no price" });
  await noPrice.getByRole("button", { name: "Redrive" }).click();
  await sees(dialog, "alone, with fresh attempts");
  await dialog.getByLabel("At most").fill("ten");
  await sees(dialog, "write a whole number");
  assert.ok(await dialog.getByRole("button", { name: "Redrive" }).isDisabled());
  await dialog.getByLabel("At most").fill("5");
  await dialog.getByRole("heading", { name: "Redrive 5 dead letters" }).waitFor();
  await dialog.getByRole("button", { name: "Cancel" }).click();

  await noPrice.getByRole("button", { name: "Redrive" }).click();
  await confirm(page, "Redrive 61 dead letters", "prices are back", "Sent 61: 61 succeeded, 0 failed again.");
  await main.getByRole("link", { name: "redriven 61" }).waitFor();

  await main.getByRole("link", { name: "Void" }).click();
  await sees(main, "1–50 of 60");
  await main.getByRole("button", { name: "Discard matching" }).click();
  await confirm(page, "Discard 60 dead letters", "test orders", "Discarded 60.");
  await sees(rows, "discarded");

  await page.goto(letter);
  await page.reload();
  await sees(page.getByRole("region", { name: "History" }), "prices are back");
});
