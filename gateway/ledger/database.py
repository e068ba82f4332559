"""Opening the database, and its two kinds of transaction.

Writers take turns, and each reads what it needs only once its turn has begun. That is what makes storing and
settling exactly-once when several gateways and commands work on one ledger.
"""

import contextlib
import os
import sqlite3
import time
from collections.abc import Iterator
from pathlib import Path

from sqlalchemy import URL, Connection, create_engine, event, inspect
from sqlalchemy.exc import DBAPIError

from gateway.ledger import layout
from gateway.ledger.errors import LedgerError
from gateway.ledger.revision import SCHEMA_REVISION, refuse_newer

WAIT_S = 30.0
_RETRY_S = 0.005


class Database:
    def __init__(self, data_dir: Path, *, wait_s: float = WAIT_S) -> None:
        self.data_dir = data_dir
        self.path = layout.database_path(data_dir)
        self._wait_s = wait_s
        self._engine = create_engine(
            URL.create("sqlite", database=str(self.path)),
            connect_args={"isolation_level": None, "timeout": 0.02},
            hide_parameters=True,
        )
        event.listen(self._engine, "connect", self._configure)
        with self._explaining_errors():
            with contextlib.suppress(FileExistsError):  # SQLite gives its side files this one's mode
                os.close(os.open(self.path, os.O_CREAT | os.O_EXCL | os.O_WRONLY, layout.PRIVATE_FILE))
            self._inode = self.path.stat().st_ino

    def migrate(self) -> None:
        """Bring the schema up to date. Alembic is large, so it is imported only if there is work for it."""
        with self._transaction("BEGIN") as connection:
            revision = _revision(connection) if inspect(connection).has_table("alembic_version") else None
        refuse_newer(revision, self.path)
        if revision == SCHEMA_REVISION:
            return
        from gateway.ledger.migrations import upgrade

        with self._transaction("BEGIN IMMEDIATE") as connection:
            upgrade(connection)

    @contextlib.contextmanager
    def reading(self) -> Iterator[Connection]:
        """One consistent view. It delays no writer."""
        with self._transaction("BEGIN") as connection:
            yield connection

    @contextlib.contextmanager
    def writing(self) -> Iterator[Connection]:
        """The only writer until the block ends; its changes are then on the disk."""
        with self._transaction("BEGIN IMMEDIATE") as connection:
            # Journals are deleted on the strength of a commit, so it must be to the ledger that others see.
            if self.path.stat().st_ino != self._inode:
                raise LedgerError(f"the ledger {self.path} was replaced while in use")
            refuse_newer(_revision(connection), self.path)
            yield connection

    def close(self) -> None:
        self._engine.dispose()

    @contextlib.contextmanager
    def _transaction(self, begin: str) -> Iterator[Connection]:
        with self._explaining_errors(), self._engine.begin() as connection:
            driver = connection.connection.driver_connection
            assert driver is not None
            self._execute_when_free(driver, begin)
            if begin == "BEGIN":
                self._execute_when_free(driver, "PRAGMA schema_version")  # takes the snapshot
            yield connection

    def _configure(self, driver: sqlite3.Connection, _record: object) -> None:
        self._execute_when_free(driver, "PRAGMA journal_mode = WAL")
        self._execute_when_free(driver, "PRAGMA synchronous = FULL")
        self._execute_when_free(driver, f"PRAGMA journal_size_limit = {64 * 1024 * 1024}")

    def _execute_when_free(self, driver: sqlite3.Connection, statement: str) -> None:
        # SQLite's own waiting backs off until it misses a busy writer's pauses, and cannot be interrupted.
        deadline_s = time.monotonic() + self._wait_s
        while True:
            try:
                driver.execute(statement).fetchall()
            except sqlite3.OperationalError as error:
                if error.sqlite_errorcode & 0xFF != sqlite3.SQLITE_BUSY or time.monotonic() > deadline_s:
                    raise
                time.sleep(_RETRY_S)
            else:
                return

    @contextlib.contextmanager
    def _explaining_errors(self) -> Iterator[None]:
        try:
            yield
        except DBAPIError as error:
            raise LedgerError(f"cannot use the ledger {self.path}: {error.orig}") from error
        except (sqlite3.Error, OSError) as error:
            raise LedgerError(f"cannot use the ledger {self.path}: {error}") from error


def _revision(connection: Connection) -> str | None:
    revision: str | None = connection.exec_driver_sql("SELECT version_num FROM alembic_version").scalar()
    return revision
