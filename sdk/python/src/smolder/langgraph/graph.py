"""Rolls the sandbox back to the checkpoint from which a run starts."""

from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from contextlib import aclosing, contextmanager
from threading import Lock
from typing import Any, TypeVar, cast

import e2b
from langchain_core.runnables import RunnableConfig
from langchain_core.runnables.config import merge_configs
from langgraph.checkpoint.base import BaseCheckpointSaver
from langgraph.pregel import Pregel

from .. import _calls
from .run import Run
from .saver import PREPARED_KEY, SandboxSaver

Graph = TypeVar("Graph", bound=Pregel[Any, Any, Any, Any])

# The IDs of the sandboxes in which this process runs a graph.
_busy: set[str] = set()
_busy_lock = Lock()


def with_sandbox(graph: Graph, sandbox: e2b.Sandbox | e2b.AsyncSandbox) -> Graph:
    """Returns a copy of a compiled graph whose checkpoints include the sandbox's files and processes.

    A run that starts from an earlier checkpoint first rolls the sandbox back to that checkpoint.
    """
    saver = graph.checkpointer
    if not isinstance(saver, BaseCheckpointSaver):
        raise ValueError("compile the graph with a checkpointer")
    if isinstance(graph, _SandboxGraph):
        raise ValueError("the graph has a sandbox already")
    copy = graph.copy({"checkpointer": SandboxSaver(saver, sandbox)})
    copy.__class__ = type(type(graph).__name__, (_SandboxGraph, type(graph)), {})
    return copy


class _SandboxGraph(Pregel[Any, Any, Any, Any]):
    """Overrides the two methods through which every run of a graph goes."""

    checkpointer: SandboxSaver

    def stream(self, input: Any, config: RunnableConfig | None = None, **options: Any) -> Iterator[Any]:
        saver, sandbox = self.checkpointer, self.checkpointer.sandbox
        start, latest = self._addresses(config, options)
        with _exclusive(sandbox.sandbox_id):
            run = Run(input, start, saver.get_tuple(start), saver.get_tuple(latest))
            connection = sandbox.connection_config
            if name := run.rollback_target(_calls.log(sandbox.sandbox_id).send(connection)):
                _calls.rollback(sandbox.sandbox_id, name).send(connection)
            options["durability"] = "sync"
            yield from super().stream(input, _prepared(config), **options)

    async def astream(self, input: Any, config: RunnableConfig | None = None, **options: Any) -> AsyncIterator[Any]:
        saver, sandbox = self.checkpointer, self.checkpointer.sandbox
        start, latest = self._addresses(config, options)
        with _exclusive(sandbox.sandbox_id):
            run = Run(input, start, await saver.aget_tuple(start), await saver.aget_tuple(latest))
            connection = sandbox.connection_config
            if name := run.rollback_target(await _calls.log(sandbox.sandbox_id).asend(connection)):
                await _calls.rollback(sandbox.sandbox_id, name).asend(connection)
            options["durability"] = "sync"
            chunks = super().astream(input, _prepared(config), **options)
            async with aclosing(cast(AsyncGenerator[Any, None], chunks)):
                async for chunk in chunks:
                    yield chunk

    def _addresses(
        self, config: RunnableConfig | None, options: dict[str, Any]
    ) -> tuple[RunnableConfig, RunnableConfig]:
        """Checks a run's arguments. Returns the address of its first checkpoint, and that of its thread's latest."""
        configurable = merge_configs(self.config, config).get("configurable", {})
        if options.get("durability") not in (None, "sync"):
            raise ValueError('a graph with a sandbox needs durability="sync", so that no node runs during a checkpoint')
        if configurable.get("checkpoint_ns"):
            raise ValueError("a subgraph's checkpoints do not include the sandbox; start from one of the root graph's")
        if "thread_id" not in configurable:
            raise ValueError("a graph with a sandbox needs a thread_id")
        thread = {"thread_id": str(configurable["thread_id"]), "checkpoint_ns": ""}
        return {"configurable": thread | {"checkpoint_id": configurable.get("checkpoint_id")}}, {"configurable": thread}


def _prepared(config: RunnableConfig | None) -> RunnableConfig:
    return {**(config or {}), "configurable": {**(config or {}).get("configurable", {}), PREPARED_KEY: True}}


@contextmanager
def _exclusive(sandbox_id: str) -> Iterator[None]:
    """Refuses a second run in one sandbox, since its rollback would undo the first run's work."""
    with _busy_lock:
        if sandbox_id in _busy:
            raise RuntimeError("another run is using this sandbox; give each concurrent run a sandbox of its own")
        _busy.add(sandbox_id)
    try:
        yield
    finally:
        _busy.remove(sandbox_id)
