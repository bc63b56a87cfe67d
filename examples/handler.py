"""A command handler: one JSON record a line on stdin, one answer a line on stdout.

    resurge run --brokers localhost:9092 --group billing --topic orders -- python3 examples/handler.py
"""

import json
import sys
from typing import Any


def handle(record: dict[str, Any]) -> dict[str, Any]:
    """Returns the answer to one record. An exception goes to the rules by its name, and is retried by default."""
    try:
        # A tombstone's value is null, and one that isn't UTF-8 comes as value_base64.
        cents = int(json.loads(record.get("value") or "")["cents"])
    except (ValueError, KeyError, TypeError) as error:
        return {"verdict": "invalid", "error": type(error).__name__, "message": str(error)}
    if cents >= 100_000:
        raise RuntimeError("the bank declined")
    print(f"charged {cents} cents", file=sys.stderr)  # stdout is for answers; stderr joins resurge's log
    return {"verdict": "ok"}


def main() -> None:
    for line in sys.stdin.buffer:
        record = json.loads(line)
        try:
            answer = handle(record)
        except Exception as error:  # noqa: BLE001 (every failure must become an answer)
            answer = {"error": type(error).__name__, "message": str(error)}
        print(json.dumps({"id": record["id"], **answer}), flush=True)


if __name__ == "__main__":
    main()
