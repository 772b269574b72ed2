"""Timeouts, forks, network rules and restarts, and what the host's other tools see."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import httpx
import pytest
from e2b import CommandExitException, Sandbox

import lab
from lab import eventually, out, sh


def test_the_host_s_tools_see_an_ordinary_container(box):
    box.files.write("/tmp/seen", "yes")
    assert sh(f"ctr task exec --exec-id seen {box.sandbox_id} cat /tmp/seen") == "yes"
    assert box.sandbox_id in sh("nerdctl ps --quiet --no-trunc")
    assert "/tmp/seen" in sh(f"smolder diff {box.sandbox_id}")


def test_an_image_with_bash_and_a_user_account_uses_them():
    with Sandbox.create(lab.PYTHON) as sandbox:
        sandbox.commands.run(
            "echo user:x:1000:1000::/home/user:/bin/bash >> /etc/passwd; install -d -o 1000 /home/user"
        )
        sandbox.files.write("made/file", "x")
        assert out(sandbox, "[[ -O made && -O made/file ]] && echo $USER $PWD") == "user /home/user"


def test_a_timeout_kills_or_pauses_and_a_request_resumes():
    killed = Sandbox.create(timeout=1)
    with Sandbox.create(lifecycle={"on_timeout": "pause", "auto_resume": True}) as paused:
        paused.files.write("/tmp/kept", "yes")
        paused.set_timeout(1)
        eventually(lambda: paused.get_info().state == "paused")
        assert out(paused, "cat /tmp/kept") == "yes"
        assert paused.get_info().state == "running"
    eventually(lambda: killed.sandbox_id not in sh("ctr containers ls -q"))


def test_a_sandbox_that_another_tool_has_paused_outlives_its_timeout():
    with Sandbox.create() as sandbox:
        sh(f"ctr task pause {sandbox.sandbox_id}")
        sandbox.set_timeout(0)
        eventually(lambda: lab.request("GET", f"/sandboxes/{sandbox.sandbox_id}").json()["expiresAt"] is None)
        assert out(sandbox.connect(), "echo alive") == "alive"


def test_a_fork_has_the_files_and_an_identity_of_its_own(box):
    box.files.write("/tmp/origin", "source")
    [clone] = box.fork()
    with clone:
        assert out(clone, "cat /tmp/origin; echo; echo $E2B_SANDBOX_ID") == f"source\n{clone.sandbox_id}"
        assert out(clone, "ip -4 -o addr show eth0") != out(box, "ip -4 -o addr show eth0")
        clone.files.write("/tmp/origin", "clone")
    assert box.files.read("/tmp/origin") == "source"
    box.fork()[0].kill()
    assert len(lab.request("GET", f"/smolder/sandboxes/{box.sandbox_id}/checkpoints").json()) == 1


def test_network_rules_apply_to_a_running_sandbox(box):
    # The peer is in a namespace behind the lab's host. Its address is reserved for documentation, and is not private.
    sh("""ip netns add peer; ip link add peer0 type veth peer eth0 netns peer
        ip addr add 198.51.100.1/24 dev peer0; ip link set peer0 up
        ip -n peer addr add 198.51.100.2/24 dev eth0; ip -n peer link set eth0 up
        systemd-run -qu peer -p NetworkNamespacePath=/run/netns/peer \\
          systemd-socket-activate --inetd --accept -l 80 echo reached""")
    try:
        reach = "nc -w 3 198.51.100.2 80"
        eventually(lambda: out(box, f"{reach} || true") == "reached")
        box.update_network({"deny_out": ["0.0.0.0/0"]})
        with pytest.raises(CommandExitException):
            out(box, reach)
        box.update_network({"deny_out": ["0.0.0.0/0"], "allow_out": ["198.51.100.2"]})
        assert out(box, reach) == "reached"
    finally:
        sh("systemctl stop peer; ip link del peer0; ip netns del peer")


def test_killing_the_server_under_load_loses_nothing(box):
    created = []
    is_over = threading.Event()

    def create(number):
        """Repeats its request until it has an answer. The idempotency key makes all repetitions name one sandbox."""
        body = {"templateID": "base", "timeout": 600, "metadata": {"load": "yes"}}
        while not is_over.is_set():
            with suppress(httpx.TransportError):
                reply = lab.request("POST", "/v2/sandboxes", json=body, headers={"Idempotency-Key": str(number)})
                if reply.status_code != 503:
                    assert reply.is_success, reply.text
                    return created.append(reply.json()["sandboxID"])
            is_over.wait(0.3)

    def append():
        """Returns the numbers that the server has said were written."""
        written = []
        for number in range(1 << 30):
            if is_over.is_set():
                return written
            try:
                box.commands.run(f"echo {number} >> /tmp/numbers")
                written.append(str(number))
            except Exception:
                is_over.wait(0.3)

    waiter = box.commands.run("read line; echo $line", background=True, stdin=True, timeout=0)
    with ThreadPoolExecutor(4) as pool:
        appender = pool.submit(append)
        creations = [pool.submit(create, number) for number in range(3)]
        try:
            # The first kill comes once a container exists, and the second once a VM is starting.
            for listing in ["ctr containers ls -q", "pgrep -x firecracker"]:
                sh(f"""until (($({listing} | wc -l) > 1)) && systemctl -q is-active smolder-serve; do sleep 0.1; done
                    systemctl kill --kill-whom=main --signal KILL smolder-serve; sleep 0.5""")
            for creation in creations:
                creation.result()
        finally:
            is_over.set()

    listed = lab.request("GET", "/v2/sandboxes", params={"metadata": "load=yes"}).json()
    assert sorted(sandbox["sandboxID"] for sandbox in listed) == sorted(created)
    for sandbox_id in created:
        with Sandbox.connect(sandbox_id) as sandbox:
            assert out(sandbox, "echo alive") == "alive"
    assert set(appender.result()) <= set(out(box, "cat /tmp/numbers || true").split())
    joined = box.commands.connect(waiter.pid)
    box.commands.send_stdin(waiter.pid, "outlived\n")
    assert joined.wait().stdout == "outlived\n"
