"""Smolder's own verbs, through the package in sdk/python."""

import pytest
from e2b import CommandExitException, InvalidArgumentException, NotFoundException

import lab
from lab import out
from smolder import AsyncSandbox, Gate, Sandbox


@pytest.fixture
def sandbox(box):
    return Sandbox.connect(box.sandbox_id)


def test_a_rollback_brings_back_files_and_a_finished_command(sandbox):
    sandbox.files.write("/tmp/step", "1")
    command = sandbox.commands.run("read line; echo $line", background=True, stdin=True, timeout=0)
    first = sandbox.checkpoint().name
    sandbox.files.write("/tmp/step", "2")
    sandbox.commands.send_stdin(command.pid, "before\n")
    assert command.wait().stdout == "before\n"
    sandbox.checkpoint("second")

    sandbox.rollback(first)
    assert sandbox.files.read("/tmp/step") == "1"
    joined = sandbox.commands.connect(command.pid)
    sandbox.commands.send_stdin(command.pid, "after\n")
    assert joined.wait().stdout == "after\n"
    tree = [(entry.name, entry.parent, entry.current) for entry in sandbox.log()]
    assert tree == [(first, None, True), ("second", first, False)]
    sandbox.forget("second")
    with pytest.raises(NotFoundException):
        sandbox.rollback("second")
    with pytest.raises(InvalidArgumentException):
        sandbox.checkpoint("../a")


def test_diff_undo_and_gates(sandbox):
    sandbox.commands.run("echo extra:x:5: >> /etc/group; mkdir /guarded")
    [change] = sandbox.diff("/etc/group", patch=True)
    assert (change.path, change.change) == ("/etc/group", "changed") and "+extra:x:5:" in change.patch
    assert [change.path for change in sandbox.undo("/etc/group")] == ["/etc/group"]
    assert "extra" not in sandbox.files.read("/etc/group")

    assert [sandbox.gate("/guarded", "ro")] == sandbox.gates() == [Gate("/guarded", "ro")]
    with pytest.raises(CommandExitException):
        sandbox.commands.run("touch /guarded/file")
    with pytest.raises(Exception, match="Read-only|not permitted|denied"):
        sandbox.files.write("/guarded/file", "")
    sandbox.gate("/guarded", "allow")


def test_a_baked_checkpoint_is_a_template(sandbox):
    sandbox.files.write("/opt/tool", "installed")
    assert sandbox.bake("baked").name == "baked"
    with Sandbox.create("baked") as clone:
        assert out(clone, "cat /opt/tool") == "installed"
    sandbox.forget("baked")


async def test_the_async_verbs(box):
    sandbox = await AsyncSandbox.connect(box.sandbox_id)
    name = (await sandbox.checkpoint()).name
    await sandbox.files.write("/later", "x")
    assert [change.path for change in await sandbox.diff(since=name)] == ["/later"]
    await sandbox.rollback(name)
    assert not await sandbox.files.exists("/later")
    await sandbox.standby()
    assert lab.state(box) == "standby"
    await sandbox.wake(hint=True)
    lab.eventually(lambda: lab.state(box) == "running")
