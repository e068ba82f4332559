"""Starting the gateway's own child processes."""

import asyncio
import os
import sys


async def start_child(module: str, *arguments: str, stderr: int | None = None) -> asyncio.subprocess.Process:
    """It imports what this process does, and has pipes for stdin and stdout. Raises OSError."""
    return await asyncio.create_subprocess_exec(
        *(sys.executable, "-P", "-m", module, *arguments),
        stdin=asyncio.subprocess.PIPE,
        stdout=asyncio.subprocess.PIPE,
        stderr=stderr,
        env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)},
        start_new_session=True,  # Ctrl-C must not reach it, even before it has set its handlers
    )
