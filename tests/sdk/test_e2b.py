"""What every supported version of E2B's Python SDK must be able to do. test_clients.py runs this with the oldest."""

import random

import httpx
import pytest
from e2b import (
    AsyncSandbox,
    CommandExitException,
    FileType,
    NotFoundException,
    PtySize,
    Sandbox,
    SandboxQuery,
    TimeoutException,
)

import lab
from lab import eventually, out


def test_a_command_has_streams_a_status_an_environment_and_a_directory(box):
    pieces = []
    with pytest.raises(CommandExitException) as failure:
        box.commands.run("echo $A $PWD; echo e >&2; exit 3", envs={"A": "é"}, cwd="/tmp", on_stdout=pieces.append)
    assert (failure.value.exit_code, failure.value.stdout, failure.value.stderr) == (3, "é /tmp\n", "e\n")
    assert "".join(pieces) == "é /tmp\n"
    assert out(box, "id -un; seq 100000 | tail -1") == "root\n100000"
    assert out(box, "id -un", user="nobody") == "nobody"
    assert out(box, "seq 100000").split() == [str(number) for number in range(1, 100001)]


def test_a_background_command_takes_input_and_can_be_joined_again(box):
    command = box.commands.run("read a; read b; echo $b $a", background=True, stdin=True)
    box.commands.send_stdin(command.pid, "one\n")
    command.disconnect()
    assert command.pid in [listed.pid for listed in box.commands.list()]
    joined = Sandbox.connect(box.sandbox_id).commands.connect(command.pid)
    box.commands.send_stdin(command.pid, "two\n")
    assert joined.wait().stdout == "two one\n"


def test_a_kill_and_a_timeout_end_the_processes(box):
    command = box.commands.run("sleep 1001", background=True)
    assert command.kill()
    with pytest.raises(TimeoutException):
        box.commands.run("sleep 1002 & sleep 1003", timeout=3)
    eventually(lambda: "sleep 100" not in out(box, "ps"))
    assert not box.commands.kill(command.pid)


def test_a_terminal_can_be_resized(box):
    terminal = box.pty.create(PtySize(rows=24, cols=80))
    box.pty.resize(terminal.pid, PtySize(rows=30, cols=100))
    box.pty.send_stdin(terminal.pid, b"stty size; exit\n")
    shown = []
    terminal.wait(on_pty=shown.append)
    assert b"30 100" in b"".join(shown)


def test_files(box):
    data = random.Random(1).randbytes(1 << 20)
    assert box.files.write("/tmp/f/a/data", data).path == "/tmp/f/a/data"
    assert b"".join(box.files.read("/tmp/f/a/data", format="stream")) == data
    box.files.write_files([{"path": "/tmp/f/empty", "data": ""}, {"path": "/tmp/f/text", "data": "é"}])
    assert out(box, "cat /tmp/f/empty /tmp/f/text") == "é"
    assert (box.files.make_dir("/tmp/f/d"), box.files.make_dir("/tmp/f/d")) == (True, False)
    box.files.rename("/tmp/f/text", "/tmp/f/d/text")
    info = box.files.get_info("/tmp/f/d/text")
    assert (info.type, info.size, info.owner, info.permissions) == (FileType.FILE, 2, "root", "-rw-r--r--")
    listed = sorted(entry.path.removeprefix("/tmp/f/") for entry in box.files.list("/tmp/f", depth=2))
    assert listed == ["a", "a/data", "d", "d/text", "empty"]
    assert httpx.get(box.download_url("/tmp/f/d/text", use_signature_expiration=600), timeout=60).text == "é"
    box.files.remove("/tmp/f")
    assert not box.files.exists("/tmp/f")
    with pytest.raises(NotFoundException):
        box.files.read("/tmp/f/empty")


def test_a_watch_reports_changes_in_new_directories(box):
    box.files.make_dir("/tmp/watched")
    watch = box.files.watch_dir("/tmp/watched", recursive=True)
    box.files.write("/tmp/watched/new/file", "x")
    names = []
    eventually(lambda: names.extend(event.name for event in watch.get_new_events()) or "new/file" in names)
    watch.stop()


def test_a_sandbox_is_listed_paused_resumed_copied_and_killed():
    with Sandbox.create(lab.BUSYBOX, metadata={"job": "a&b=c"}, envs={"A": "1"}) as sandbox:
        counter = sandbox.commands.run("read n; echo $((A + n))", background=True, stdin=True, timeout=0)
        counter.disconnect()
        sandbox.set_timeout(1000)
        sandbox.pause()
        [listed] = Sandbox.list(SandboxQuery(metadata={"job": "a&b=c"})).next_items()
        assert (listed.sandbox_id, listed.state, listed.template_id) == (sandbox.sandbox_id, "paused", lab.BUSYBOX)
        assert not sandbox.is_running()
        sandbox.connect()
        [sample] = sandbox.get_metrics()
        assert 0 < sample.mem_used < sample.mem_total

        snapshot = sandbox.create_snapshot().snapshot_id
        with Sandbox.create(snapshot) as clone:
            for each, number, total in [(sandbox, 1, "2\n"), (clone, 5, "6\n")]:
                joined = each.commands.connect(counter.pid)
                each.commands.send_stdin(counter.pid, f"{number}\n")
                assert joined.wait().stdout == total
        assert (Sandbox.delete_snapshot(snapshot), Sandbox.delete_snapshot(snapshot)) == (True, False)
    assert not sandbox.is_running() and not sandbox.kill()
    with pytest.raises(NotFoundException):
        Sandbox.connect(sandbox.sandbox_id)


async def test_the_async_client(box):
    sandbox = await AsyncSandbox.connect(box.sandbox_id)
    await sandbox.files.make_dir("/tmp/async")
    names = []
    watch = await sandbox.files.watch_dir("/tmp/async", lambda event: names.append(event.name))
    await sandbox.files.write("/tmp/async/file", "text")
    while not names:
        assert (await sandbox.commands.run("cat /tmp/async/file")).stdout == "text"
    await watch.stop()
    assert names[0] == "file"
