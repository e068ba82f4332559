import json
from datetime import UTC, datetime, timedelta
from pathlib import Path

START = datetime(2026, 3, 1, tzinfo=UTC)
HEADER = {"farebox": "capture", "version": 1, "started": START.isoformat(), "mode": "text"}
HELLO = {"model": "simulated", "messages": [{"role": "user", "content": "Grüß dich"}]}


def write_lines(name, records):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text("".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records))
    return str(name)


def captured(name, time_s=0, **fields):
    time = (START + timedelta(seconds=time_s)).isoformat()
    usual = {"tenant": "ads", "route": "chat", "model": "simulated", "input_tokens": 100, "output_tokens": 5}
    return {"farebox": "request", "id": name, "time": time, **usual, **fields}


def batch_line(name, url="/v1/chat/completions", body=HELLO, **more):
    return {"custom_id": name, "method": "POST", "url": url, "body": body, **more}


def write_trace(*rows):
    lines = [("time_s", "input_tokens", "output_tokens"), *rows]
    Path("trace.csv").write_text("".join(",".join(map(str, line)) + "\n" for line in lines))
    return "trace.csv"
