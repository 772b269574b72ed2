"""A checkpointer that stores a checkpoint of the sandbox with each checkpoint of the graph."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from typing import Any

import e2b
from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import BaseCheckpointSaver, ChannelVersions, Checkpoint, CheckpointMetadata

from .. import _calls
from .delegate import DelegatingSaver
from .links import SANDBOX_KEY, Link, link_of, links_of, new_link

# A run's configuration has this key once `with_sandbox` has prepared the sandbox for the run.
PREPARED_KEY = "__smolder_prepared"
# LangGraph adds this key to the configuration of every run.
_RUNTIME_KEY = "__pregel_runtime"

# The arguments `config` and `filter` of `list`.
_Selection = tuple[RunnableConfig | None, dict[str, Any] | None]


class SandboxSaver(DelegatingSaver):
    """Wraps the checkpointer `saver`, which goes on storing the graph's state. Reads never touch the sandbox.

    Deleting a graph's checkpoint also removes its sandbox's checkpoint, unless another one still links to that.
    """

    def __init__(self, saver: BaseCheckpointSaver[Any], sandbox: e2b.Sandbox | e2b.AsyncSandbox) -> None:
        super().__init__(saver)
        self.sandbox = sandbox

    def with_allowlist(self, extra_allowlist: Collection[tuple[str, ...]]) -> SandboxSaver:
        return SandboxSaver(self.saver.with_allowlist(extra_allowlist), self.sandbox)

    def put(
        self,
        config: RunnableConfig,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        new_versions: ChannelVersions,
    ) -> RunnableConfig:
        if not _needs_link(config):
            return self.saver.put(config, checkpoint, metadata, new_versions)
        if _is_copy_of_parent(config, metadata) and (link := link_of(self.saver.get_tuple(config))):
            return self.saver.put(config, checkpoint, link.add_to(metadata), new_versions)
        link = new_link(self.sandbox.sandbox_id)
        _calls.checkpoint(*link).send(self.sandbox.connection_config)
        try:
            return self.saver.put(config, checkpoint, link.add_to(metadata), new_versions)
        except Exception:
            self._free({link})
            raise

    async def aput(
        self,
        config: RunnableConfig,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        new_versions: ChannelVersions,
    ) -> RunnableConfig:
        if not _needs_link(config):
            return await self.saver.aput(config, checkpoint, metadata, new_versions)
        if _is_copy_of_parent(config, metadata) and (link := link_of(await self.saver.aget_tuple(config))):
            return await self.saver.aput(config, checkpoint, link.add_to(metadata), new_versions)
        link = new_link(self.sandbox.sandbox_id)
        await _calls.checkpoint(*link).asend(self.sandbox.connection_config)
        try:
            return await self.saver.aput(config, checkpoint, link.add_to(metadata), new_versions)
        except Exception:
            await self._afree({link})
            raise

    def delete_thread(self, thread_id: str) -> None:
        links = self._links(_in_threads([thread_id]))
        self.saver.delete_thread(thread_id)
        self._free(links)

    async def adelete_thread(self, thread_id: str) -> None:
        links = await self._alinks(_in_threads([thread_id]))
        await self.saver.adelete_thread(thread_id)
        await self._afree(links)

    def delete_for_runs(self, run_ids: Sequence[str]) -> None:
        links = self._links(_with_metadata("run_id", run_ids))
        self.saver.delete_for_runs(run_ids)
        self._free(links)

    async def adelete_for_runs(self, run_ids: Sequence[str]) -> None:
        links = await self._alinks(_with_metadata("run_id", run_ids))
        await self.saver.adelete_for_runs(run_ids)
        await self._afree(links)

    def prune(self, thread_ids: Sequence[str], *, strategy: str = "keep_latest") -> None:
        links = self._links(_in_threads(thread_ids))
        self.saver.prune(thread_ids, strategy=strategy)
        self._free(links)

    async def aprune(self, thread_ids: Sequence[str], *, strategy: str = "keep_latest") -> None:
        links = await self._alinks(_in_threads(thread_ids))
        await self.saver.aprune(thread_ids, strategy=strategy)
        await self._afree(links)

    def _links(self, selections: Iterable[_Selection]) -> set[Link]:
        return links_of(saved for config, fields in selections for saved in self.saver.list(config, filter=fields))

    async def _alinks(self, selections: Iterable[_Selection]) -> set[Link]:
        listings = [self.saver.alist(config, filter=fields) for config, fields in selections]
        return links_of([saved for listing in listings async for saved in listing])

    def _free(self, links: set[Link]) -> None:
        """Removes the sandbox's checkpoints among `links` to which no stored checkpoint links."""
        for link in links - self._links(_with_metadata(SANDBOX_KEY, {link.sandbox_id for link in links})):
            with suppress(e2b.NotFoundException):
                _calls.forget(link.name).send(self.sandbox.connection_config)

    async def _afree(self, links: set[Link]) -> None:
        for link in links - await self._alinks(_with_metadata(SANDBOX_KEY, {link.sandbox_id for link in links})):
            with suppress(e2b.NotFoundException):
                await _calls.forget(link.name).asend(self.sandbox.connection_config)


def _needs_link(config: RunnableConfig) -> bool:
    """Only the root graph's checkpoints are linked, because a subgraph may run while other nodes use the sandbox."""
    configurable = config["configurable"]
    if _RUNTIME_KEY in configurable and PREPARED_KEY not in configurable:
        raise ValueError("nothing would roll this graph's sandbox back; run the graph that with_sandbox returns")
    return not configurable.get("checkpoint_ns")


def _is_copy_of_parent(config: RunnableConfig, metadata: CheckpointMetadata) -> bool:
    """Returns whether the checkpoint comes from `update_state` or begins a replay, so that no node has run for it."""
    is_outside_run = _RUNTIME_KEY not in config["configurable"]
    source = metadata.get("source")
    return source in ("update", "fork") or (source == "input" and is_outside_run)


def _in_threads(thread_ids: Iterable[str]) -> list[_Selection]:
    return [({"configurable": {"thread_id": thread_id}}, None) for thread_id in thread_ids]


def _with_metadata(key: str, values: Iterable[str]) -> list[_Selection]:
    return [(None, {key: value}) for value in values]
