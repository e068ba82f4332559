"""Flushes journals to the disk, apart from the database so that its troubles cannot delay this."""

from pathlib import Path

from gateway.ledger import layout


class JournalSyncer:
    def __init__(self, data_dir: Path) -> None:
        self._data_dir = data_dir
        self._synced_bytes: dict[Path, int] = {}  # one entry for each segment that exists

    def sync(self) -> None:
        """Flush each segment that has grown, and the directory entries that lead to a new one."""
        sizes: dict[Path, int] = {}
        for directory in layout.journal_dirs(self._data_dir):
            for number in layout.segment_numbers(directory):
                path = layout.segment_path(directory, number)
                try:
                    sizes[path] = path.stat().st_size
                    if sizes[path] != self._synced_bytes.get(path):
                        layout.sync_path(path)
                    if path not in self._synced_bytes:
                        for parent in (directory, directory.parent, self._data_dir):
                            layout.sync_path(parent)
                except FileNotFoundError:  # stored and deleted meanwhile
                    continue
        self._synced_bytes = sizes
