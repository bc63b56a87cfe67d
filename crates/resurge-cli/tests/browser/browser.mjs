// Opens a page in headless Chromium, and fails the script on any error in it or any request to another host.

import assert from "node:assert/strict";
import { createRequire } from "node:module";

const { chromium } = createRequire(import.meta.url)("playwright-core");

export async function withPage(run, options = {}) {
  const args = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"];
  const browser = await chromium.launch({ executablePath: process.env.CHROMIUM, args });
  try {
    const page = await browser.newPage({ viewport: { width: 1280, height: 860 }, ...options });
    const faults = [];
    page.setDefaultTimeout(60_000);
    page.on("pageerror", (error) => faults.push(error.stack));
    page.on("dialog", (dialog) => faults.push(`a script has opened a dialog: ${dialog.message()}`));
    page.on("request", (request) => /^(http:\/\/(127\.0\.0\.1|localhost):|file:|data:|blob:)/.test(request.url()) || faults.push(request.url()));
    try {
      await run(page);
    } finally {
      assert.deepEqual(faults, []);
    }
  } finally {
    await browser.close();
  }
}
