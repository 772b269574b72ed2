"""Wrong, odd, oversized and slow requests."""

import socket

import httpx
import pytest
from e2b import AuthenticationException, InvalidArgumentException, Sandbox, SandboxException

import lab
from lab import out


def test_a_wrong_or_removed_key_is_refused(box):
    key = lab.sh("smolder key create removed")
    sandbox = Sandbox.connect(box.sandbox_id, api_key=key)
    assert lab.sh(f"grep -rlF {key} /var/lib/smolder/keys /etc/smolder || true; smolder key rm removed") == ""
    for wrong in [key, lab.KEY[:-8] + "0" * 8, "../keys"]:
        with pytest.raises(AuthenticationException):
            Sandbox.create(api_key=wrong)
    with pytest.raises(AuthenticationException):
        sandbox.commands.run("true")
    assert httpx.get(f"{lab.URL}/sandboxes").status_code == 401


@pytest.mark.parametrize(
    ("path", "body", "status", "words"),
    [
        ("/sandboxes", {}, 400, "templateID"),
        ("/sandboxes", {"templateID": "/etc"}, 404, "was not found"),
        ("/sandboxes", {"templateID": "../../etc"}, 404, "was not found"),
        ("/sandboxes", {"templateID": "base", "timeout": -1}, 400, "not valid"),
        ("/sandboxes", {"templateID": "base", "envVars": {"A=B": ""}}, 400, "A=B"),
        ("/sandboxes", {"templateID": "base", "metadata": {"a": "x" * 70_000}}, 400, "64 KiB"),
        ("/sandboxes", {"templateID": "base", "network": {"maskRequestHost": "x" * 70_000}}, 400, "64 KiB"),
        ("/sandboxes", {"templateID": "base", "network": {"denyOut": ["a b"]}}, 400, "a b"),
        ("/sandboxes", {"templateID": "base", "volumeMounts": [{"name": "/", "path": "/host"}]}, 501, "volumes"),
        ("/sandboxes", {"templateID": "code-interpreter-v1"}, 501, "code interpreter"),
        ("/sandboxes", {"templateID": "x" * (4 << 20)}, 413, "4 MiB"),
        ("/v3/templates", {}, 501, "template builds"),
        ("/secrets", {}, 501, "secrets"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_refusal_names_its_cause(path, body, status, words):
    reply = lab.request("POST", path, json=body)
    assert (reply.status_code, reply.json()["code"]) == (status, status)
    assert words in reply.json()["message"]


def test_a_slow_request_is_cut_off():
    with socket.create_connection(("127.0.0.1", httpx.URL(lab.URL).port), timeout=60) as client:
        client.sendall(f"POST /sandboxes HTTP/1.1\r\nX-API-Key: {lab.KEY}\r\nContent-Length: 9\r\n\r\n{{".encode())
        assert b" 408 " in client.makefile("rb").readline()


def test_odd_text_stays_text(box):
    text = "-$(touch pwned) `touch pwned`; 'a\" %41+\\ \r\nX-Injected: é*"
    box.files.write(f"/tmp/{text}/{text}", text)
    assert box.files.read(f"/tmp/{text}/{text}") == text
    assert [entry.name for entry in box.files.list(f"/tmp/{text}")] == [text]
    assert box.commands.run('printf "%s" "$A" "${PWD#/tmp/}"', envs={"A": text}, cwd=f"/tmp/{text}").stdout == text * 2
    assert out(box, "find /tmp /root -name pwned") == ""


def test_a_bad_command_or_path_is_refused(box):
    for bad in [
        lambda: box.commands.run("echo \0"),
        lambda: box.commands.run("#" * 300_000),
        lambda: box.commands.run("true", cwd="/missing"),
        lambda: box.files.read("/tmp"),
        lambda: box.files.write("/tmp/a\0b", ""),
        lambda: box.files.write("/tmp/" + "x" * 300, "x"),
    ]:
        with pytest.raises(InvalidArgumentException):
            bad()
    with pytest.raises((AuthenticationException, SandboxException), match="stranger"):
        box.commands.run("true", user="stranger")
    assert out(box, "echo alive") == "alive"


def test_an_upload_that_breaks_off_leaves_the_old_file(box):
    box.commands.run("echo old contents > /tmp/kept; ln /tmp/kept /tmp/link")
    head = (
        f"POST /files?path=/tmp/kept HTTP/1.1\r\nE2b-Sandbox-Id: {box.sandbox_id}\r\n"
        f"X-Access-Token: {box._envd_access_token}\r\nContent-Length: {8 << 20}\r\n\r\n"
    )
    with socket.create_connection(("127.0.0.1", httpx.URL(lab.URL).port), timeout=60) as client:
        client.sendall(head.encode() + b"x" * (2 << 20))
        lab.eventually(lambda: int(out(box, "df -k / | awk 'NR == 2 {print $3}'")) > 1024)
    assert box.files.read("/tmp/kept") == "old contents\n"
    for text in ["new", "newer and longer than before", ""]:
        box.files.write("/tmp/kept", text)
        assert box.files.read("/tmp/link") == text
    box.files.write("/etc/hosts", "127.0.0.1 localhost\n")
    assert box.files.read("/etc/hosts") == "127.0.0.1 localhost\n"
