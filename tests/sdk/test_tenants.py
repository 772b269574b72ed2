"""A second key, whose namespace and limits are its own."""

import httpx
import pytest
from e2b import CommandExitException, RateLimitException, Sandbox, SandboxException

import lab
from lab import out, sh

IMAGE = "127.0.0.1:5000/allowed/busybox:1"


@pytest.fixture(scope="module")
def other_key():
    sh(f"""mkdir -p /run/registry /etc/containerd/certs.d/127.0.0.1:5000; cd /run/registry
        echo '{{version: 0.1, http: {{addr: "127.0.0.1:5000"}}, storage: {{inmemory: {{}}}}}}' > config.yml
        echo 'server = "http://127.0.0.1:5000"' > /etc/containerd/certs.d/127.0.0.1:5000/hosts.toml
        systemd-run --collect -qu registry docker-registry serve $PWD/config.yml
        curl -s --retry 30 --retry-connrefused --retry-delay 1 127.0.0.1:5000/v2/
        ctr images push --local --plain-http {IMAGE} {lab.BUSYBOX}""")
    yield sh("smolder -n other key create other --max-sandboxes 1 --max-checkpoints 1 --max-cpus 1")
    sh(f"""smolder key rm other; systemctl stop registry; rm -r /run/registry /etc/containerd/certs.d/127.0.0.1:5000
        ctr -n other images rm --sync {IMAGE}""")


@pytest.fixture(scope="module")
def other(other_key):
    """The other key's sandbox, whose image is pulled."""
    with Sandbox.create(IMAGE, api_key=other_key, timeout=3600, request_timeout=300) as sandbox:
        yield sandbox


def test_neither_key_can_see_wake_reach_or_clone_the_other_s_sandbox(box, other, other_key):
    for target, key, own, own_key in [(box, lab.KEY, other, other_key), (other, other_key, box, lab.KEY)]:
        lab.serve_page(target, 8000, "secret")
        target.commands.run("httpd -p 8001 -h /tmp/www8000")
        address = out(target, "ip -4 -o addr show eth0").split()[3].split("/")[0]
        assert sh(f"curl -s {address}:8001") == "secret"
        snapshot = target.create_snapshot().snapshot_id
        at = f"/sandboxes/{target.sandbox_id}"
        lab.request("POST", f"/smolder{at}/standby", key).raise_for_status()
        namespace = "default" if target is box else "other"

        assert [row["sandboxID"] for row in lab.request("GET", "/v2/sandboxes", own_key).json()] == [own.sandbox_id]
        assert lab.request("GET", "/snapshots", own_key).json() == []
        for method, path, body in [
            *[("GET", path, None) for path in [at, f"{at}/metrics", f"/smolder{at}/diff", f"/smolder{at}/checkpoints"]],
            *[
                ("POST", f"{at}/{verb}", {"timeout": 1})
                for verb in ["connect", "timeout", "pause", "fork", "snapshots"]
            ],
            ("POST", f"/smolder{at}/wake", {}),
            ("PUT", f"{at}/network", {}),
            ("DELETE", at, None),
            ("DELETE", f"/templates/{snapshot}", None),
            ("POST", "/sandboxes", {"templateID": snapshot}),
            ("POST", "/sandboxes", {"templateID": f"{namespace}/{snapshot}"}),
            ("POST", f"/smolder/sandboxes/{own.sandbox_id}/rollback", {"name": snapshot}),
        ]:
            assert lab.request(method, path, own_key, json=body).status_code == 404, (method, path, body)

        tokens = {"X-Access-Token": own._envd_access_token, "E2B-Traffic-Access-Token": own.traffic_access_token}
        assert lab.get_port(target, 8000, tokens | {"X-API-Key": own_key}).status_code == 403
        route = {"E2b-Sandbox-Id": target.sandbox_id}
        read = httpx.get(f"{lab.URL}/files", params={"path": "/tmp/www8000/index.html"}, headers=tokens | route)
        assert read.status_code == 502 and "was not found" in read.text
        with pytest.raises(CommandExitException):
            out(own, f"nc -w 2 {address} 8001")

        assert lab.state(target, namespace) == "standby"
        assert lab.get_port(target, 8000, {"X-API-Key": key}).text == "secret"
        assert Sandbox.delete_snapshot(snapshot, api_key=key)


def test_a_key_s_limits(other, other_key):
    options = {"api_key": other_key, "retries": 0}
    with pytest.raises(RateLimitException, match="limit of 1 sandboxes"):
        Sandbox.create(IMAGE, **options)
    too_large = lab.request("POST", "/sandboxes", other_key, json={"templateID": IMAGE, "cpuCount": 2})
    assert too_large.is_client_error and "1 vCPUs" in too_large.text
    with pytest.raises(SandboxException, match="serve.pull"):
        Sandbox.create("127.0.0.1:5000/forbidden/busybox:1", **options)
    snapshot = other.create_snapshot().snapshot_id
    with pytest.raises(RateLimitException, match="limit of 1 checkpoints"):
        other.create_snapshot(**options)
    assert Sandbox.delete_snapshot(snapshot, **options)
