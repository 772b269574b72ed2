"""The LangGraph checkpointer, with a real sandbox."""

import operator
import subprocess
import sys
from pathlib import Path
from typing import Annotated, TypedDict

import pytest
from langgraph.checkpoint.conformance import checkpointer_test, validate
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver
from langgraph.graph import START, StateGraph
from langgraph.types import Command, interrupt

import lab
from smolder import Sandbox
from smolder.langgraph import SandboxSaver, with_sandbox


class State(TypedDict):
    seen: Annotated[list[str], operator.add]


@pytest.fixture
def sandbox(box):
    sandbox = Sandbox.connect(box.sandbox_id)
    sandbox.files.write("/log", "")
    yield sandbox
    for entry in sandbox.log():
        sandbox.forget(entry.name)


def appending(sandbox, letter):
    return letter, lambda _: {"seen": [lab.out(sandbox, f"printf {letter} >> /log; cat /log")]}


def chain(*nodes):
    return StateGraph(State).add_sequence(nodes).add_edge(START, nodes[0][0])


def thread(name):
    return {"configurable": {"thread_id": name}}


def test_the_example_finds_its_files_and_a_process_s_memory():
    example = Path(__file__).parent / "../../sdk/python/examples/time_travel.py"
    printed = subprocess.run([sys.executable, example, "base"], stdout=subprocess.PIPE, text=True, check=True).stdout
    assert printed.splitlines() == [
        "['total 1, file 1', 'total 2, file 1 1', 'total 3, file 1 1 1']",
        "['total 1, file 1', 'total 11, file 1 10', 'total 21, file 1 10 10']",
    ]
    assert lab.request("GET", "/snapshots").json() == []


async def test_conformance(sandbox):
    @checkpointer_test(name="SandboxSaver")
    async def saver():
        async with AsyncSqliteSaver.from_conn_string(":memory:") as inner:
            yield SandboxSaver(inner, sandbox)

    results = (await validate(saver)).results.values()
    assert [failure for result in results for failure in result.failures] == []
    assert sum(result.tests_passed for result in results) >= 58


async def test_a_replay_rolls_back_and_a_read_does_not(sandbox):
    builder = chain(appending(sandbox, "a"), appending(sandbox, "b"))
    graph = with_sandbox(builder.compile(checkpointer=InMemorySaver()), sandbox)
    assert (await graph.ainvoke({"seen": []}, thread("t")))["seen"] == ["a", "ab"]
    [past] = [state async for state in graph.aget_state_history(thread("t")) if state.next == ("b",)]
    await graph.aget_state(past.config)
    await graph.aupdate_state(past.config, {"seen": ["edited"]})
    assert sandbox.files.read("/log") == "ab"
    assert (await graph.ainvoke(None, past.config))["seen"] == ["a", "ab"]
    await graph.checkpointer.adelete_thread("t")
    assert sandbox.log() == []


@pytest.fixture
def interrupted(sandbox):
    """A graph whose thread `t` has stopped in a step of two nodes, of which `a` has finished."""
    builder = StateGraph(State).add_node(*appending(sandbox, "a")).add_node("ask", lambda _: {"seen": [interrupt("?")]})
    graph = with_sandbox(builder.add_edge(START, "a").add_edge(START, "ask").compile(InMemorySaver()), sandbox)
    graph.invoke({"seen": []}, thread("t"))
    return graph


def test_a_resumed_step_keeps_the_work_of_its_finished_nodes(sandbox, interrupted):
    sandbox.checkpoint()
    assert interrupted.invoke(Command(resume="yes"), interrupted.get_state(thread("t")).config)["seen"] == ["a", "yes"]
    assert sandbox.files.read("/log") == "a"


def test_a_step_whose_work_the_sandbox_has_lost_can_only_be_repeated(sandbox, interrupted):
    interrupted.invoke({"seen": []}, thread("other"))
    with pytest.raises(RuntimeError, match="to repeat that step"):
        interrupted.invoke(Command(resume="yes"), thread("t"))
    for _ in range(2):
        interrupted.invoke(None, interrupted.get_state(thread("t")).config)
    assert interrupted.invoke(Command(resume="yes"), thread("t"))["seen"] == ["a", "yes"]
    assert sandbox.files.read("/log") == "a"


def test_each_thread_continues_with_its_own_files(sandbox):
    graph = with_sandbox(chain(appending(sandbox, "a")).compile(InMemorySaver()), sandbox)
    runs = [graph.invoke({"seen": []}, thread(name))["seen"][-1] for name in ["one", "two", "one"]]
    assert runs == ["a", "aa", "aa"]


def test_a_run_that_could_not_be_kept_together_is_refused(sandbox):
    builder = chain(("nothing", lambda _: {}))
    graph = with_sandbox(builder.compile(InMemorySaver()), sandbox)
    with pytest.raises(ValueError, match="durability"):
        graph.invoke({"seen": []}, thread("t"), durability="async")
    with pytest.raises(ValueError, match="subgraph"):
        graph.invoke(None, {"configurable": {"thread_id": "t", "checkpoint_ns": "child"}})
    with pytest.raises(ValueError, match="with_sandbox"):
        builder.compile(SandboxSaver(InMemorySaver(), sandbox)).invoke({"seen": []}, thread("t"), durability="sync")
    unfinished = graph.stream({"seen": []}, thread("t"), stream_mode="values")
    next(unfinished)
    with pytest.raises(RuntimeError, match="another run"):
        graph.invoke({"seen": []}, thread("u"))
    unfinished.close()
