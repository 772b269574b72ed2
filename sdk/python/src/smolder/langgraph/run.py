"""Decides whether a run must begin with a rollback of the sandbox."""

from dataclasses import dataclass
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import CheckpointTuple
from langgraph.types import Command

from ..results import LogEntry
from .links import link_of


@dataclass(frozen=True)
class Run:
    """A run that is about to begin."""

    input: Any
    config: RunnableConfig
    start: CheckpointTuple | None
    """The checkpoint from which the run starts. A new thread has none."""
    latest: CheckpointTuple | None
    """The latest checkpoint of the run's thread."""

    def rollback_target(self, log: list[LogEntry]) -> str | None:
        """Returns the name of the checkpoint to roll the sandbox back to, or `None` if it stays as it is."""
        link = link_of(self.start)
        if self._is_replay():
            if link is None:
                raise ValueError("this checkpoint was made without a sandbox, so the sandbox cannot go back to it")
            return link.name
        if link is None or link.is_latest_in(log):
            return None
        if self._reuses_finished_nodes():
            raise RuntimeError(
                "the sandbox no longer has what the finished nodes of this thread's last step did; "
                "to repeat that step, run with the input None and the config from get_state"
            )
        return link.name

    def _is_replay(self) -> bool:
        """Returns whether LangGraph will run nodes again that may have run from this checkpoint before."""
        if self.start is None or self.latest is None or not self.config["configurable"].get("checkpoint_id"):
            return False
        if self.start.checkpoint["id"] != self.latest.checkpoint["id"]:
            return True
        is_resume = isinstance(self.input, Command) and self.input.resume is not None
        is_unused_update = self.start.metadata.get("source") == "update" and not self.start.pending_writes
        return not (is_resume or is_unused_update)

    def _reuses_finished_nodes(self) -> bool:
        """Returns whether the run finishes a step in which some nodes have stored their results."""
        writes = self.start.pending_writes if self.start else None
        has_results = any(channel not in ("__error__", "__interrupt__", "__resume__") for _, channel, _ in writes or [])
        return has_results and (self.input is None or isinstance(self.input, Command))
