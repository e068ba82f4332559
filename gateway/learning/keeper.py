"""Reading what was learned at start, and writing it at intervals and at exit, off the event loop."""

import asyncio
import logging
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from gateway.learning.profiles import LearnedProfiles
from gateway.learning.stored import VERSION, Stored, read_stored, write_stored
from gateway.telemetry.logs import log
from policies.prediction import OutputPredictor, PromptEstimator

_SAVE_INTERVAL_S = 30.0


class Keeper:
    def __init__(
        self, data_dir: Path, profiles: LearnedProfiles, prompts: PromptEstimator, outputs: OutputPredictor
    ) -> None:
        self._data_dir = data_dir
        self._profiles = profiles
        self._prompts = prompts
        self._outputs = outputs
        self._on_disk = Stored()
        self._is_failing = False
        self._worker = ThreadPoolExecutor(1, "keep-learned")  # one, so that the last write is the newest

    async def load(self) -> None:
        self._on_disk = stored = await asyncio.to_thread(read_stored, self._data_dir)
        self._profiles.load(stored.backends)
        self._prompts.restore(stored.tokens_per_byte)
        self._outputs.restore(stored.output_tokens)

    async def keep_saving(self) -> None:
        """Runs until cancelled."""
        while True:
            await asyncio.sleep(_SAVE_INTERVAL_S)
            await self.save()

    async def save(self) -> None:
        stored = Stored(VERSION, self._profiles.snapshot(), self._prompts.history(), self._outputs.history())
        await asyncio.get_running_loop().run_in_executor(self._worker, self._write, stored)

    async def close(self) -> None:
        await self.save()
        self._worker.shutdown()

    def _write(self, stored: Stored) -> None:
        if stored == self._on_disk:
            return
        try:
            write_stored(self._data_dir, stored)
        except OSError as error:
            if not self._is_failing:
                log(logging.WARNING, "learned_file_unwritable", cause=error.strerror)
            self._is_failing = True
        else:
            self._on_disk, self._is_failing = stored, False
