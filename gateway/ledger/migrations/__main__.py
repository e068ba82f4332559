"""Migrate one ledger: `python -m gateway.ledger.migrations DATA_DIR`."""

import contextlib
import sys
from pathlib import Path

from gateway.ledger.database import Database
from gateway.ledger.errors import LedgerError

if __name__ == "__main__":
    try:
        with contextlib.closing(Database(Path(sys.argv[1]))) as database:
            database.migrate()
    except LedgerError as error:
        sys.exit(str(error))
