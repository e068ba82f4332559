"""A running gateway's copy of the key store. While the store cannot be read, the last good copy holds."""

import asyncio
import logging
from collections import Counter
from collections.abc import Callable

from gateway.config.roster import Roster
from gateway.telemetry.logs import log
from gateway.tenants.key_admin import config_keys
from gateway.tenants.key_store import KeyStore, no_keys
from policies.errors import FareboxError

_POLL_INTERVAL_S = 0.5


class KeyWatch:
    def __init__(self, store: KeyStore, changed: Callable[[], None]) -> None:
        self.store = store
        self.stored = no_keys()
        self.is_readable = True
        self._changed = changed
        self._stamp: object = None
        self._reading = asyncio.Lock()  # or an earlier reading could replace a later one
        self._dormant: set[str] = set()

    async def load(self) -> None:
        """Raises FareboxError: a gateway that started without the store would take revoked keys."""
        self.stored = await asyncio.to_thread(self.store.read)

    async def refresh(self) -> None:
        async with self._reading:
            self._stamp = self.store.stamp()
            try:
                stored = await asyncio.to_thread(self.store.read)
            except FareboxError as error:
                if self.is_readable:
                    log(logging.ERROR, "keys_unreadable", cause=str(error))
                self.is_readable = False
                return
            if stored.id_secret != self.stored.id_secret:
                log(logging.WARNING, "keys_replaced", before=len(self.stored.keys), after=len(stored.keys))
            elif not self.is_readable:
                log(logging.INFO, "keys_readable")
            self.stored, self.is_readable = stored, True
            self._changed()

    async def keep_watching(self) -> None:
        """Runs until cancelled."""
        while True:
            await asyncio.sleep(_POLL_INTERVAL_S)
            if self.store.stamp() != self._stamp or not self.is_readable:
                await self.refresh()

    async def take_config(self, roster: Roster) -> None:
        """Note the config's keys in the store, and say whose created keys have stopped or started working."""
        unrevoked = Counter(
            key.tenant for key in self.stored.keys.values() if key.sha256 and not key.revoked_us
        )
        dormant = unrevoked.keys() - roster.digests.keys()
        for tenant in sorted((dormant ^ self._dormant) & unrevoked.keys()):
            event = "keys_dormant" if tenant in dormant else "keys_work_again"
            log(logging.WARNING, event, tenant=tenant, keys=unrevoked[tenant])
        self._dormant = dormant

        def note() -> None:
            with self.store.changing() as stored:
                stored.in_config = config_keys(roster, stored)

        try:
            await asyncio.to_thread(note)
        except FareboxError as error:
            log(logging.WARNING, "config_keys_not_noted", cause=str(error))
