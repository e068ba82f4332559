"""Reading traces and merging them into one."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from itertools import count
from operator import attrgetter
from pathlib import Path
from typing import get_args

import msgspec

from backends.tables import Table, read_table
from gateway.ledger.facts import Outcome
from loadtest.notes import Note
from loadtest.traces.captures import checked_segments, in_order_of_time, is_capture
from loadtest.traces.clock import spread_over_ticks
from loadtest.traces.formats import CAPTURE, FORMATS, LAYOUTS, SESSIONS, TraceFormat, tenants, token_counts
from loadtest.traces.request import BLOCK_TOKENS, OUTCOMES_WITH_A_SIZE, TraceRequest
from loadtest.traces.sessions import Session, sessions_in
from policies.errors import InputError

_MAX_SPAN_DAYS = 366
_ID_TYPES = frozenset({int, str})


def read_traces(paths: Iterable[Path | str], note: Note = lambda _: None) -> list[TraceRequest]:
    """All the files' requests in order of time, each file starting at zero. `note` hears what is left out."""
    return _read(paths, note, takes_sessions=False)[0]


def read_traces_and_sessions(
    paths: Iterable[Path | str], note: Note = lambda _: None
) -> tuple[list[TraceRequest], list[Session]]:
    """Files of both kinds, in any order. Each is read only once, as it may be a pipe."""
    return _read(paths, note, takes_sessions=True)


def _read(
    paths: Iterable[Path | str], note: Note, takes_sessions: bool
) -> tuple[list[TraceRequest], list[Session]]:
    formats = {each.layout: each for each in (*FORMATS, CAPTURE)}
    unused_hashes = count()
    requests: list[TraceRequest] = []
    sessions: list[Session] = []
    for path in map(Path, paths):
        table = _capture_table(path, note) if is_capture(path) else read_table(path, LAYOUTS)
        if table.layout != SESSIONS:
            requests += _requests_in(table, formats[table.layout], unused_hashes.__next__, note)
        elif takes_sessions:
            sessions += sessions_in(table, note)
        else:
            raise InputError(
                f"{path}: this is a trace of sessions, which has no arrival times; "
                "give it to `simulate`, `plan` or `replay` with --users N"
            )
    return sorted(requests, key=attrgetter("time_s")), sessions


def _capture_table(path: Path, note: Note) -> Table:
    table = Table(path, CAPTURE.layout, [*CAPTURE.layout.required, *CAPTURE.layout.optional])
    for _, _, line, each in in_order_of_time(checked_segments(path, note)):
        # Its blocks are cut by bytes, so there may be a few more than its tokens fill.
        hash_ids = each.hash_ids[: -(-each.input_tokens // BLOCK_TOKENS)]
        sizes = (each.input_tokens, each.output_tokens)
        table.add_row(line, [each.time, *sizes, each.tenant, each.outcome, each.streamed, hash_ids])
    return table


def _requests_in(
    table: Table, form: TraceFormat, new_hash: Callable[[], int], note: Note
) -> list[TraceRequest]:
    outcomes = table.texts("outcome")
    for each in dict.fromkeys(outcomes):
        # Taken for a failure, another word for success would thin the traffic.
        if each and each.casefold() not in get_args(Outcome) and form is not CAPTURE:
            cause = f"is not one of {', '.join(get_args(Outcome))}; correct it, or remove the column"
            raise table.error(outcomes.index(each), "outcome", cause)
    sized = {each for each in set(outcomes) if each.casefold() in OUTCOMES_WITH_A_SIZE}
    failed = table.keep_rows([each in sized for each in outcomes])
    if form.no_output_means_failed:
        failed += table.keep_rows([tokens > 0 for tokens in token_counts(table, form.output_tokens)])
    if not table.lines:
        raise InputError(f"{table.path}:1: the trace has no requests{' but failed ones' if failed else ''}")
    if failed:
        note(f"{table.path}: left out {failed:,} request(s) that failed or were refused")
    inputs = [tokens or 1 for tokens in token_counts(table, form.input_tokens)]
    return list(
        map(
            TraceRequest,
            _arrivals_s(table, form),
            inputs,
            token_counts(table, form.output_tokens),
            tenants(table),
            _block_hashes(table, inputs, new_hash, note),
            table.booleans("streamed", if_blank=True),
        )
    )


def _arrivals_s(table: Table, form: TraceFormat) -> list[float]:
    if form.clock == "calendar":
        times = table.times(form.time)
        start = min(times)
        times_s = [(time - start).total_seconds() for time in times]
    else:
        readings = table.decimals(form.time)
        first, per_second = min(readings), 1000 if form.clock == "milliseconds" else 1
        elapsed = [reading - first for reading in readings]
        times_s = list(map(float, elapsed if per_second == 1 else (each / per_second for each in elapsed)))
    if (last_s := max(times_s)) > _MAX_SPAN_DAYS * 86400:
        cause = f"is over {_MAX_SPAN_DAYS} days after the time on line {table.lines[times_s.index(0)]}"
        raise table.error(times_s.index(last_s), form.time, f"{cause}; check both, and their unit")
    return spread_over_ticks(times_s, from_calendar=form.clock == "calendar")


def _block_hashes(
    table: Table, inputs: list[int], new_hash: Callable[[], int], note: Note
) -> list[tuple[int, ...]]:
    """Number the blocks afresh, so that two are equal only in one file and after the same blocks."""
    if not any(table.values("hash_ids")):
        return [()] * len(inputs)
    known: dict[tuple[int, object], int] = {}
    prompts = []
    overlong_lines = []
    for row, (ids, tokens) in enumerate(zip(table.values("hash_ids"), inputs, strict=True)):
        ids = _from_text(ids) or []
        if not isinstance(ids, list) or not _ID_TYPES.issuperset(map(type, ids)):
            raise table.error(row, "hash_ids", "is not a JSON list of numbers")
        blocks = -(-tokens // BLOCK_TOKENS)
        if len(ids) > blocks:
            overlong_lines.append(table.lines[row])
        hashes, previous = [], -1
        for block_id in ids[:blocks]:
            if (found := known.get(key := (previous, block_id))) is None:
                found = known[key] = new_hash()
            hashes.append(previous := found)
        prompts.append(tuple(hashes))
    if overlong_lines:
        note(
            f"{table.path}:{overlong_lines[0]}: {len(overlong_lines):,} request(s) have more hash_ids than "
            f"blocks of {BLOCK_TOKENS} tokens; the extra ones are ignored, so cache hits may be overstated"
        )
    return prompts


def _from_text(cell: object) -> object:
    """A CSV file holds a list as its JSON."""
    if isinstance(cell, str):
        with suppress(ValueError, RecursionError):
            return msgspec.json.decode(cell, type=list[int | str])
    return cell
