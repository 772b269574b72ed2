"""Builds and sends the requests for Smolder's own routes. The sync and async sandboxes share them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from typing import Any, Generic, TypeVar
from urllib.parse import quote

import httpx
from e2b import ConnectionConfig, InvalidArgumentException, NotFoundException, SandboxException
from e2b.api import client_async, client_sync, handle_api_exception

from .results import Access, Change, Checkpoint, Gate, LogEntry

T = TypeVar("T")
Result = TypeVar("Result", Change, Checkpoint, Gate, LogEntry)

_EXCEPTIONS: dict[int, type[Exception]] = {400: InvalidArgumentException, 404: NotFoundException}


@dataclass(frozen=True)
class Call(Generic[T]):
    """A request, and the function that turns the JSON of its response into a result."""

    method: str
    path: str
    parse: Callable[[Any], T]
    body: dict[str, Any] | None = None
    query: dict[str, Any] | None = None

    def send(self, config: ConnectionConfig) -> T:
        client = client_sync.get_api_client(config).get_httpx_client()
        return self._result(client.request(self.method, self.path, json=self.body, params=self.query))

    async def asend(self, config: ConnectionConfig) -> T:
        client = client_async.get_api_client(config).get_async_httpx_client()
        return self._result(await client.request(self.method, self.path, json=self.body, params=self.query))

    def _result(self, response: httpx.Response) -> T:
        if not response.is_success:
            raise handle_api_exception(response, _EXCEPTIONS.get(response.status_code, SandboxException))
        return self.parse(response.json() if response.content else None)


def checkpoint(sandbox_id: str, name: str | None) -> Call[Checkpoint]:
    return Call("POST", _route(sandbox_id, "checkpoints"), _one(Checkpoint), {"name": name})


def bake(sandbox_id: str, name: str) -> Call[Checkpoint]:
    return Call("POST", _route(sandbox_id, "bake"), _one(Checkpoint), {"name": name})


def rollback(sandbox_id: str, name: str) -> Call[None]:
    return Call("POST", _route(sandbox_id, "rollback"), _nothing, {"name": name})


def log(sandbox_id: str) -> Call[list[LogEntry]]:
    return Call("GET", _route(sandbox_id, "checkpoints"), _many(LogEntry))


def forget(name: str) -> Call[None]:
    return Call("DELETE", f"/smolder/checkpoints/{quote(name, safe='')}", _nothing)


def diff(sandbox_id: str, paths: Sequence[str], since: str | None, patch: bool) -> Call[list[Change]]:
    query = {"path": paths, "patch": patch} | ({} if since is None else {"since": since})
    return Call("GET", _route(sandbox_id, "diff"), _many(Change), query=query)


def undo(sandbox_id: str, paths: Sequence[str], to: str | None) -> Call[list[Change]]:
    return Call("POST", _route(sandbox_id, "undo"), _many(Change), {"paths": paths, "to": to})


def gate(sandbox_id: str, path: str, access: Access) -> Call[Gate]:
    return Call("PUT", _route(sandbox_id, "gates"), _one(Gate), {"path": path, "access": access})


def gates(sandbox_id: str) -> Call[list[Gate]]:
    return Call("GET", _route(sandbox_id, "gates"), _many(Gate))


def standby(sandbox_id: str) -> Call[None]:
    return Call("POST", _route(sandbox_id, "standby"), _nothing)


def wake(sandbox_id: str, hint: bool) -> Call[None]:
    return Call("POST", _route(sandbox_id, "wake"), _nothing, {"hint": hint})


def _route(sandbox_id: str, verb: str) -> str:
    return f"/smolder/sandboxes/{quote(sandbox_id, safe='')}/{verb}"


def _one(kind: type[Result]) -> Callable[[Any], Result]:
    """Returns a parser that ignores unknown fields, since a later server may send more."""
    return lambda json: kind(**{field.name: json[field.name] for field in fields(kind) if field.name in json})


def _many(kind: type[Result]) -> Callable[[Any], list[Result]]:
    return lambda json: [_one(kind)(item) for item in json]


def _nothing(_: Any) -> None:
    return None
