"""The link from a graph's checkpoint to a sandbox's checkpoint. It is stored in the graph checkpoint's metadata."""

import uuid
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, cast

from langgraph.checkpoint.base import CheckpointMetadata, CheckpointTuple

from ..results import LogEntry

SANDBOX_KEY = "smolder_sandbox"
_NAME_KEY = "smolder_checkpoint"
_NAME_PREFIX = "langgraph-"


class Link(NamedTuple):
    """The name of a sandbox's checkpoint, and the sandbox that made it."""

    sandbox_id: str
    name: str

    def add_to(self, metadata: CheckpointMetadata) -> CheckpointMetadata:
        return cast(CheckpointMetadata, {**metadata, SANDBOX_KEY: self.sandbox_id, _NAME_KEY: self.name})

    def is_latest_in(self, log: list[LogEntry]) -> bool:
        """Returns whether this is the last checkpoint that any graph has made in the sandbox's present history."""
        parents = {entry.name: entry.parent for entry in log}
        name = next((entry.name for entry in log if entry.current), None)
        while name is not None and not name.startswith(_NAME_PREFIX):
            name = parents.get(name)
        return name == self.name


def new_link(sandbox_id: str) -> Link:
    return Link(sandbox_id, _NAME_PREFIX + uuid.uuid4().hex)


def link_of(saved: CheckpointTuple | None) -> Link | None:
    metadata: Mapping[str, Any] = saved.metadata if saved else {}
    return Link(metadata[SANDBOX_KEY], metadata[_NAME_KEY]) if _NAME_KEY in metadata else None


def links_of(checkpoints: Iterable[CheckpointTuple]) -> set[Link]:
    return {link for saved in checkpoints if (link := link_of(saved))}
