"""Runs each line of stdin as a statement that uses E2B's SDK, and prints a line when the statement is done."""

import sys

from e2b import Sandbox


def used(sandbox: Sandbox) -> Sandbox:
    sandbox.commands.run("true")
    return sandbox


names = {"Sandbox": Sandbox, "used": used}
for statement in sys.stdin:
    exec(statement, names)
    print("done", flush=True)
