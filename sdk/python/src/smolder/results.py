"""What Smolder's own routes return. The fields are those of `docs/openapi.yaml`."""

from dataclasses import dataclass
from typing import Literal

Access = Literal["allow", "ro", "deny"]


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint that has just been stored."""

    name: str
    stop_micros: int
    """How long the sandbox's processes were stopped."""
    removed: list[str]
    """The first of the paths that baking removed."""
    removed_count: int
    warnings: list[str]


@dataclass(frozen=True)
class LogEntry:
    """A checkpoint in a sandbox's tree."""

    name: str
    parent: str | None
    """The nearest ancestor that still exists."""
    bytes: int
    """The disk space that the checkpoint adds to the older ones."""
    created_unix_millis: int
    sandbox: str
    image: str
    baked: bool
    current: bool
    """Whether the sandbox last made this checkpoint, was rolled back to it, or started from it."""


@dataclass(frozen=True)
class Change:
    """A path that was added, changed or deleted."""

    path: str
    change: str
    type: Literal["file", "directory", "symlink", "special"] | None = None
    bytes: int | None = None
    renamed_from: str | None = None
    renamed_to: str | None = None
    patch: str | None = None


@dataclass(frozen=True)
class Gate:
    """What a sandbox may do with a path and all that is beneath it."""

    path: str
    access: Access
