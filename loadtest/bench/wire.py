"""The bytes that the benchmark's upstream answers with, in the shapes and sizes of vLLM 0.32."""

import json

MODEL = "bench"
STEP_S = 0.02  # between two chunks of a stream
CONTENT_MARK = b'"delta":{"content":'  # once in each chunk that carries a token
DONE = b"data: [DONE]\n\n"

WORDS = (
    *("the", "of", "a", "replica", "serves", "requests", "while", "its", "queue", "drains", "and", "rent"),
    *("is", "paid", "by", "hour", "so", "every", "token", "has", "price", "throughput", "naïve", "2048"),
    *("usage", "error", "東京", '"quoted"', "line\n", "—", "latency", "in", "to", "cache", "step", "batch"),
)
_TOKENS = [json.dumps(f" {word}", ensure_ascii=False).encode() for word in WORDS]

_HEAD = b"HTTP/1.1 %b\r\nserver: uvicorn\r\ncontent-type: %b\r\n%b\r\n\r\n"
STREAM_HEAD = _HEAD % (b"200 OK", b"text/event-stream; charset=utf-8", b"transfer-encoding: chunked")
_ENVELOPE = (
    b'{"id":"chatcmpl-%016x","object":"chat.completion%b","created":1700000000,"model":"%b","choices":['
)
_USAGE = b'"usage":{"prompt_tokens":%d,"total_tokens":%d,"completion_tokens":%d}'

_LABELS = f'engine="0",model_name="{MODEL}"'
_HISTOGRAMS = 26
_BUCKETS = 22


def reply(body: bytes, content_type: bytes = b"application/json", status: bytes = b"200 OK") -> bytes:
    return _HEAD % (status, content_type, b"content-length: %d" % len(body)) + body


def models() -> bytes:
    model = {
        "id": MODEL,
        "object": "model",
        "created": 1700000000,
        "owned_by": "vllm",
        "max_model_len": 32768,
    }
    return reply(json.dumps({"object": "list", "data": [model]}).encode())


def completion(number: int, prompt_tokens: int, output_tokens: int) -> bytes:
    text = b"".join(_token(number, index)[1:-1] for index in range(output_tokens))
    return reply(
        _ENVELOPE % (number, b"", MODEL.encode())
        + b'{"index":0,"message":{"role":"assistant","content":"%b","refusal":null,"tool_calls":[]},' % text
        + b'"logprobs":null,"finish_reason":"length","stop_reason":null,"token_ids":null}],'
        + _USAGE % (prompt_tokens, prompt_tokens + output_tokens, output_tokens)
        + b',"service_tier":null,"prompt_logprobs":null,"prompt_token_ids":null,"kv_transfer_params":null}'
    )


def role_chunk(number: int) -> bytes:
    choice = b'{"index":0,"delta":{"role":"assistant","content":""},"logprobs":null,"finish_reason":null}'
    return _event(number, choice + b'],"prompt_token_ids":null,"prompt_text":null}')


def token_chunk(number: int, index: int, *, last: bool) -> bytes:
    finish = b'"length","stop_reason":null' if last else b"null"
    choice = b'{"index":0,%b%b},"logprobs":null,"finish_reason":%b,"token_ids":null}]}'
    return _event(number, choice % (CONTENT_MARK, _token(number, index), finish))


def usage_chunk(number: int, prompt_tokens: int, output_tokens: int) -> bytes:
    return _event(number, b"],%b}" % (_USAGE % (prompt_tokens, prompt_tokens + output_tokens, output_tokens)))


def stream_end() -> bytes:
    return _framed(DONE) + _framed(b"")


def histogram_metrics() -> bytes:
    """The bulk of a scrape, which a gateway has to read past. It brings the whole to about 60 KB."""
    lines = []
    for family in range(_HISTOGRAMS):
        name = f"vllm:request_phase_{family}_time_seconds"
        lines += [f"# HELP {name} Histogram of time spent in one phase.", f"# TYPE {name} histogram"]
        lines += [f'{name}_bucket{{{_LABELS},le="{1.5**n:.3f}"}} {n * 1013}.0' for n in range(_BUCKETS)]
        lines += [f'{name}_bucket{{{_LABELS},le="+Inf"}} 30000.0']
        lines += [f"{name}_{part}{{{_LABELS}}} 30000.0" for part in ("count", "sum")]
    return "\n".join(lines).encode() + b"\n"


def load_metrics(running: int, prompt_tokens: int, output_tokens: int) -> bytes:
    figures = {
        "num_requests_running": running,
        "num_requests_waiting": 0,
        "kv_cache_usage_perc": min(1, running / 400),
        "num_preemptions_total": 0,
        "prompt_tokens_total": prompt_tokens,
        "prompt_tokens_cached_total": 0,
        "generation_tokens_total": output_tokens,
    }
    lines = ["process_start_time_seconds 1.7e+09"]
    lines += [f"vllm:{name}{{{_LABELS}}} {float(value)}" for name, value in figures.items()]
    cache = 'block_size="16",enable_prefix_caching="True",engine="0",num_gpu_blocks="17500"'
    return "\n".join([*lines, f"vllm:cache_config_info{{{cache}}} 1.0\n"]).encode()


def _token(number: int, index: int) -> bytes:
    return _TOKENS[(number + index * 7) % len(_TOKENS)]


def _event(number: int, rest: bytes) -> bytes:
    return _framed(b"data: " + _ENVELOPE % (number, b".chunk", MODEL.encode()) + rest + b"\n\n")


def _framed(data: bytes) -> bytes:
    return b"%x\r\n%b\r\n" % (len(data), data)
