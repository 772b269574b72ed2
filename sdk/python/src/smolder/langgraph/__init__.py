"""Keeps a LangGraph graph's state together with a sandbox's files and processes.

A checkpointer cannot tell a replay from a read of the state, so the work has two parts. `SandboxSaver` stores a
checkpoint of the sandbox with each checkpoint of the graph. `with_sandbox` rolls the sandbox back before a run.
"""

from .graph import with_sandbox
from .saver import SandboxSaver

__all__ = ["SandboxSaver", "with_sandbox"]
