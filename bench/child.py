"""The `command` workload's handler: it parses each record and answers ok."""

import json
import sys

for line in sys.stdin.buffer:
    record = json.loads(line)
    sys.stdout.write(json.dumps({"id": record["id"], "verdict": "ok"}) + "\n")
    sys.stdout.flush()
