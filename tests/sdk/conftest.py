"""`hack/test sdk` starts the server, and sets the variables that E2B's SDKs read."""

import pytest
from e2b import Sandbox

import lab


@pytest.fixture(scope="module")
def box():
    """A busybox sandbox, which has neither bash nor an account `user`. The tests of one file share it."""
    with Sandbox.create(timeout=3600) as sandbox:
        yield sandbox


@pytest.fixture(scope="module", autouse=True)
def no_sandbox_is_left():
    before = {sandbox["sandboxID"] for sandbox in lab.request("GET", "/v2/sandboxes").json()}
    yield
    left = {sandbox["sandboxID"] for sandbox in lab.request("GET", "/v2/sandboxes").json()} - before
    for sandbox_id in left:
        lab.request("DELETE", f"/sandboxes/{sandbox_id}")
    assert not left
