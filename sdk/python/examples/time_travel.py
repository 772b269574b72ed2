"""A graph goes back in time, and finds its files and a process's memory as they were: time_travel.py IMAGE"""

import operator
import sys
from typing import Annotated, TypedDict

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, StateGraph

from smolder import Sandbox
from smolder.langgraph import with_sandbox

# This process adds up the numbers that it is sent. The total exists only in its memory.
ADDER = "while read n < /tmp/in; do total=$((total + n)); echo $total > /tmp/out; done"


class State(TypedDict):
    number: int
    seen: Annotated[list[str], operator.add]


def add(state: State) -> dict[str, list[str]]:
    """Sends the number to the process, and appends it to a file. Reports the process's total and the file."""
    script = 'echo "$N" > /tmp/in; echo "$N" >> /tmp/log; echo total $(cat /tmp/out), file $(cat /tmp/log)'
    return {"seen": [sandbox.commands.run(script, envs={"N": str(state["number"])}).stdout.strip()]}


builder = StateGraph(State).add_sequence([("first", add), ("second", add), ("third", add)]).add_edge(START, "first")

with Sandbox.create(sys.argv[1]) as sandbox:
    sandbox.commands.run("mkfifo /tmp/in /tmp/out")
    sandbox.commands.run(ADDER, background=True, timeout=0)
    graph = with_sandbox(builder.compile(checkpointer=InMemorySaver()), sandbox)
    thread: RunnableConfig = {"configurable": {"thread_id": "example"}}
    print(graph.invoke({"number": 1, "seen": []}, thread)["seen"])

    # Go back to the moment before the second step, and continue with another number.
    past = next(state for state in graph.get_state_history(thread) if state.next == ("second",))
    print(graph.invoke(None, graph.update_state(past.config, {"number": 10}))["seen"])

    # The sandbox's checkpoints last as long as the thread's.
    graph.checkpointer.delete_thread("example")
