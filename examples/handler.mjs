// An HTTP handler: the body is the record's value, and the status is the verdict.
//
//   node examples/handler.mjs &
//   resurge run --brokers localhost:9092 --group billing --topic orders --url http://127.0.0.1:8080/orders

import { createServer } from "node:http";
import { text } from "node:stream/consumers";

class ValidationError extends Error {
  name = "ValidationError";
}

/**
 * @param {string} value
 * @returns {Promise<void>}
 */
async function handle(value) {
  const { cents } = JSON.parse(value) ?? {};
  if (!Number.isInteger(cents)) throw new ValidationError("cents must be a whole number");
  if (cents >= 100_000) throw new Error("the bank declined");
  console.log(`charged ${cents} cents`);
}

const server = createServer(async (request, response) => {
  try {
    await handle(await text(request));
    response.writeHead(204).end();
  } catch (thrown) {
    const error = thrown instanceof Error ? thrown : new Error(String(thrown));
    // 422 dead-letters the record at once, 500 retries it with backoff, and 503 would wait without using attempts.
    const status = error instanceof SyntaxError || error instanceof ValidationError ? 422 : 500;
    response.writeHead(status, { "Resurge-Error": error.name }).end(error.message);
  }
});

server.listen(Number(process.env.PORT ?? 8080), "127.0.0.1", () => console.log(JSON.stringify(server.address())));
