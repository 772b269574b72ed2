"""The sandbox for asyncio."""

import e2b

from . import _calls
from .results import Access, Change, Checkpoint, Gate, LogEntry


class AsyncSandbox(e2b.AsyncSandbox):
    """An `e2b.AsyncSandbox` that also has Smolder's verbs. They raise E2B's exceptions."""

    async def checkpoint(self, name: str | None = None) -> Checkpoint:
        """Stores the sandbox's files and processes. A checkpoint with no name is removed with the sandbox."""
        return await _calls.checkpoint(self.sandbox_id, name).asend(self.connection_config)

    async def bake(self, name: str) -> Checkpoint:
        """Stores a checkpoint that is cleaned of temporary files. Its name is a template for other sandboxes."""
        return await _calls.bake(self.sandbox_id, name).asend(self.connection_config)

    async def rollback(self, name: str) -> None:
        """Takes the sandbox back to a checkpoint, in place. Open streams end, so connect to commands again."""
        await _calls.rollback(self.sandbox_id, name).asend(self.connection_config)

    async def log(self) -> list[LogEntry]:
        """Lists the checkpoints in the sandbox's tree, oldest first."""
        return await _calls.log(self.sandbox_id).asend(self.connection_config)

    async def forget(self, name: str) -> None:
        """Removes a checkpoint. This also works after the sandbox has been killed."""
        await _calls.forget(name).asend(self.connection_config)

    async def diff(self, *paths: str, since: str | None = None, patch: bool = False) -> list[Change]:
        """Lists the changes under `paths`, or all changes, against the image or the checkpoint `since`."""
        return await _calls.diff(self.sandbox_id, paths, since, patch).asend(self.connection_config)

    async def undo(self, *paths: str, to: str | None = None) -> list[Change]:
        """Puts `paths` back as they are in the image or the checkpoint `to`. The processes keep running."""
        return await _calls.undo(self.sandbox_id, paths, to).asend(self.connection_config)

    async def gate(self, path: str, access: Access) -> Gate:
        """Sets what the sandbox may do with a path and all that is beneath it."""
        return await _calls.gate(self.sandbox_id, path, access).asend(self.connection_config)

    async def gates(self) -> list[Gate]:
        """Lists the sandbox's gates."""
        return await _calls.gates(self.sandbox_id).asend(self.connection_config)

    async def standby(self) -> None:
        """Puts the sandbox to sleep until its next request or timer."""
        await _calls.standby(self.sandbox_id).asend(self.connection_config)

    async def wake(self, *, hint: bool = False) -> None:
        """Wakes the sandbox from standby. With `hint`, this returns without waiting for the wake."""
        await _calls.wake(self.sandbox_id, hint).asend(self.connection_config)
