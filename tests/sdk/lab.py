"""Helpers that reach the lab and its server without going through an SDK."""

import json
import os
import shlex
import subprocess
import time

import httpx

BUSYBOX = "localhost/busybox:lab"
PYTHON = "localhost/python:lab"
URL = os.environ["E2B_API_URL"]
KEY = os.environ["E2B_API_KEY"]


def sh(script):
    """Runs a script as root in the lab, and returns its output."""
    command = ["ssh", "-nT", "-F", os.environ["LAB_SSH_CONFIG"], "lab", "exec bash -ec " + shlex.quote(script)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done
    return done.stdout.strip()


def request(method, path, key=KEY, headers=None, **options):
    return httpx.request(method, URL + path, headers={"X-API-Key": key, **(headers or {})}, timeout=120, **options)


def get_port(sandbox, port, headers=None):
    """Requests `/` from a sandbox's port, which E2B's two headers name."""
    route = {"E2b-Sandbox-Id": sandbox.sandbox_id, "E2b-Sandbox-Port": str(port)}
    return httpx.get(URL, headers=route | (headers or {}), timeout=120)


def serve_page(sandbox, port, text):
    sandbox.files.write(f"/tmp/www{port}/index.html", text)
    sandbox.commands.run(f"httpd -p 127.0.0.1:{port} -h /tmp/www{port}")


def state(sandbox, namespace="default"):
    """Returns the sandbox's state as `smolder ls` shows it."""
    rows = json.loads(sh(f"smolder -n {namespace} ls --json"))
    return next(row["state"] for row in rows if row["id"] == sandbox.sandbox_id)


def out(sandbox, script, **options):
    return sandbox.commands.run(script, **options).stdout.strip()


def eventually(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.3)
