"""A checkpointer that passes calls on to another."""

from __future__ import annotations

from collections.abc import AsyncIterator, Iterator, Sequence
from typing import Any, Self

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import BaseCheckpointSaver, CheckpointTuple

_OPTIONAL_METHODS = [
    prefix + name for name in ("delete_for_runs", "copy_thread", "prune", "get_transcript") for prefix in ("", "a")
]


class DelegatingSaver(BaseCheckpointSaver[Any]):
    """Passes on every call that neither adds a checkpoint nor deletes one. A subclass provides the others."""

    def __new__(cls, saver: BaseCheckpointSaver[Any], *_: Any, **__: Any) -> Self:
        # LangGraph takes an overridden method for a capability, so those that `saver` lacks must not be overridden.
        inherited = {name: getattr(BaseCheckpointSaver, name) for name in _OPTIONAL_METHODS}
        lacking = {name: method for name, method in inherited.items() if getattr(type(saver), name) is method}
        return super().__new__(type(cls.__name__, (cls,), lacking))

    def __init__(self, saver: BaseCheckpointSaver[Any]) -> None:
        super().__init__(serde=saver.serde)
        self.saver = saver

    @property
    def config_specs(self) -> Any:
        return self.saver.config_specs

    def get_next_version(self, current: Any, channel: None) -> Any:
        return self.saver.get_next_version(current, channel)

    def get_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        return self.saver.get_tuple(config)

    async def aget_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        return await self.saver.aget_tuple(config)

    def list(self, config: RunnableConfig | None, **options: Any) -> Iterator[CheckpointTuple]:
        return self.saver.list(config, **options)

    def alist(self, config: RunnableConfig | None, **options: Any) -> AsyncIterator[CheckpointTuple]:
        return self.saver.alist(config, **options)

    def put_writes(
        self, config: RunnableConfig, writes: Sequence[tuple[str, Any]], task_id: str, task_path: str = ""
    ) -> None:
        self.saver.put_writes(config, writes, task_id, task_path)

    async def aput_writes(
        self, config: RunnableConfig, writes: Sequence[tuple[str, Any]], task_id: str, task_path: str = ""
    ) -> None:
        await self.saver.aput_writes(config, writes, task_id, task_path)

    def copy_thread(self, source_thread_id: str, target_thread_id: str) -> None:
        self.saver.copy_thread(source_thread_id, target_thread_id)

    async def acopy_thread(self, source_thread_id: str, target_thread_id: str) -> None:
        await self.saver.acopy_thread(source_thread_id, target_thread_id)

    def get_transcript(self, **options: Any) -> Any:
        return self.saver.get_transcript(**options)

    async def aget_transcript(self, **options: Any) -> Any:
        return await self.saver.aget_transcript(**options)

    def get_delta_channel_history(self, **options: Any) -> Any:
        return self.saver.get_delta_channel_history(**options)

    async def aget_delta_channel_history(self, **options: Any) -> Any:
        return await self.saver.aget_delta_channel_history(**options)
