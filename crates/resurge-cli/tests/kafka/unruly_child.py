"""Misbehaves as each record's key says, the first time. A success emits the offset, to show whose answer it was."""

import json
import sys

late = None
for line in sys.stdin.buffer:
    record = json.loads(line)
    emit = [{"topic": record["topic"] + "-out", "key": str(record["offset"]), "value": record["key"]}]
    success = json.dumps({"id": record["id"], "verdict": "ok", "emit": emit})
    refusal = json.dumps({"id": record["id"], "verdict": "invalid"})
    trick = record["key"] if record["attempt"] == 1 else "none"
    if trick == "floods":
        sys.stderr.write(("noise " * 20 + "\n") * 40_000 + "x" * 5_000_000 + "\n")
    elif trick == "prints":
        print("debug: got a record", line.decode().strip(), "[1]", "", sep="\n")
    elif trick == "twice":
        print(success)
        success = refusal
    elif trick == "late":
        late = refusal
        continue
    elif trick == "dies":
        print("my last words", file=sys.stderr, flush=True)
        print(refusal[:-1], end="", flush=True)
        sys.exit(7)
    elif late and record["key"] == "late":
        print(late)
    print(success, flush=True)
