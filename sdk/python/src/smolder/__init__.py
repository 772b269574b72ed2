"""E2B's sandboxes, with the further verbs of `smolder serve`."""

from .async_sandbox import AsyncSandbox
from .results import Access, Change, Checkpoint, Gate, LogEntry
from .sandbox import Sandbox

__all__ = ["Access", "AsyncSandbox", "Change", "Checkpoint", "Gate", "LogEntry", "Sandbox"]
