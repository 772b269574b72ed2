"""The sandbox for synchronous code."""

import e2b

from . import _calls
from .results import Access, Change, Checkpoint, Gate, LogEntry


class Sandbox(e2b.Sandbox):
    """An `e2b.Sandbox` that also has Smolder's verbs. They raise E2B's exceptions."""

    def checkpoint(self, name: str | None = None) -> Checkpoint:
        """Stores the sandbox's files and processes. A checkpoint with no name is removed with the sandbox."""
        return _calls.checkpoint(self.sandbox_id, name).send(self.connection_config)

    def bake(self, name: str) -> Checkpoint:
        """Stores a checkpoint that is cleaned of temporary files. Its name is a template for other sandboxes."""
        return _calls.bake(self.sandbox_id, name).send(self.connection_config)

    def rollback(self, name: str) -> None:
        """Takes the sandbox back to a checkpoint, in place. Open streams end, so connect to commands again."""
        _calls.rollback(self.sandbox_id, name).send(self.connection_config)

    def log(self) -> list[LogEntry]:
        """Lists the checkpoints in the sandbox's tree, oldest first."""
        return _calls.log(self.sandbox_id).send(self.connection_config)

    def forget(self, name: str) -> None:
        """Removes a checkpoint. This also works after the sandbox has been killed."""
        _calls.forget(name).send(self.connection_config)

    def diff(self, *paths: str, since: str | None = None, patch: bool = False) -> list[Change]:
        """Lists the changes under `paths`, or all changes, against the image or the checkpoint `since`."""
        return _calls.diff(self.sandbox_id, paths, since, patch).send(self.connection_config)

    def undo(self, *paths: str, to: str | None = None) -> list[Change]:
        """Puts `paths` back as they are in the image or the checkpoint `to`. The processes keep running."""
        return _calls.undo(self.sandbox_id, paths, to).send(self.connection_config)

    def gate(self, path: str, access: Access) -> Gate:
        """Sets what the sandbox may do with a path and all that is beneath it."""
        return _calls.gate(self.sandbox_id, path, access).send(self.connection_config)

    def gates(self) -> list[Gate]:
        """Lists the sandbox's gates."""
        return _calls.gates(self.sandbox_id).send(self.connection_config)

    def standby(self) -> None:
        """Puts the sandbox to sleep until its next request or timer."""
        _calls.standby(self.sandbox_id).send(self.connection_config)

    def wake(self, *, hint: bool = False) -> None:
        """Wakes the sandbox from standby. With `hint`, this returns without waiting for the wake."""
        _calls.wake(self.sandbox_id, hint).send(self.connection_config)
