"""Bringing the database up to date with the journals, in short transactions that others can get between."""

import contextlib
import math
import time
from collections.abc import Iterator
from pathlib import Path

from sqlalchemy import Connection, NullPool, create_engine

from gateway.ledger import layout
from gateway.ledger.boots import unclosed_boots
from gateway.ledger.database import Database
from gateway.ledger.errors import LedgerError
from gateway.ledger.ingest import ingest_batch
from gateway.ledger.schema import metadata
from gateway.ledger.settler import settle_steps
from policies.errors import InputError

_TRANSACTION_S = 0.2


def journals_to_store(database: Database) -> list[Path]:
    """Includes those that were removed by hand, whose processes must still be closed."""
    with database.reading() as connection:
        root = layout.journals_path(database.data_dir)
        known = {root / boot.boot_id for boot in unclosed_boots(connection)}
        return sorted(known.union(layout.journal_dirs(database.data_dir)))


def settle(database: Database, *, draft_after_us: int, deadline_s: float = math.inf) -> bool:
    """Returns whether all that can be settled now has been. The deadline is on the monotonic clock."""
    while True:
        with database.writing() as connection:
            commit_at_s = time.monotonic() + _TRANSACTION_S
            steps = settle_steps(connection, draft_after_us=draft_after_us)
            if all(time.monotonic() < commit_at_s for _ in steps):
                return True
        if time.monotonic() >= deadline_s:
            return False


def catch_up(database: Database) -> None:
    """Store every fact written so far, and settle or draft all of them."""
    for journal_dir in journals_to_store(database):
        while not ingest_batch(database, journal_dir).is_last:
            pass
    settle(database, draft_after_us=0)


def has_ledger(data_dir: Path) -> bool:
    try:
        return layout.database_path(data_dir).exists() or bool(layout.journal_dirs(data_dir))
    except OSError as error:
        raise LedgerError(f"cannot read the ledger in {data_dir}: {error.strerror}") from error


@contextlib.contextmanager
def open_ledger(data_dir: Path, *, refresh: bool = True) -> Iterator[Database | None]:
    """The ledger, caught up unless told otherwise. None, and nothing is created, if there is none."""
    if not has_ledger(data_dir):
        yield None
        return
    with contextlib.closing(Database(data_dir)) as database:
        database.migrate()
        if refresh:
            catch_up(database)
        yield database


@contextlib.contextmanager
def reading_ledger(data_dir: Path, *, refresh: bool = True) -> Iterator[Connection]:
    """One consistent view of the ledger, which is an empty one in memory if there is none."""
    with open_ledger(data_dir, refresh=refresh) as database:
        if database is not None:
            with database.reading() as connection:
                yield connection
        else:
            with create_engine("sqlite://", poolclass=NullPool).begin() as connection:
                metadata.create_all(connection)
                yield connection


@contextlib.contextmanager
def existing_ledger(data_dir: Path) -> Iterator[Database]:
    with open_ledger(data_dir) as database:
        if database is None:
            raise InputError(f"there is no ledger in {data_dir}")
        yield database
