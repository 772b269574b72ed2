"""Requests for a sandbox's ports, and the server's own listener."""

import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor

import httpx
from e2b import Sandbox

import lab
from lab import eventually, sh

ECHO = r"""#!/bin/sh
while read -r line && [ ${#line} -gt 1 ]; do :; done
printf 'HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n'
exec cat
"""


def test_a_request_is_routed_by_host_name_or_by_header_and_wakes_the_sandbox(box):
    lab.serve_page(box, 8000, "page")
    token = {"E2B-Traffic-Access-Token": box.traffic_access_token}
    assert lab.get_port(box, 8000, token).text == "page"
    assert lab.get_port(box, 8000).status_code == 403
    closed = lab.get_port(box, 8001, token)
    assert closed.status_code == 502 and "port is not open" in closed.text

    sh(f"smolder standby {box.sandbox_id}")
    assert lab.state(box) == "standby"
    assert httpx.get(lab.URL, headers={"Host": box.get_host(8000)}, timeout=120).text == "page"


SLOW_SERVER = """
import http.server, time
http.server.HTTPServer.request_queue_size = 1
server = http.server.HTTPServer(("", 8000), http.server.SimpleHTTPRequestHandler)
print(flush=True)
time.sleep(3)
server.serve_forever()
"""


def test_requests_wait_for_a_server_whose_backlog_is_full():
    with Sandbox.create(lab.PYTHON, network={"allow_public_traffic": True}) as sandbox:
        next(iter(sandbox.commands.run('python3 -c "$S"', envs={"S": SLOW_SERVER}, background=True, timeout=0)))
        with ThreadPoolExecutor(4) as pool:
            assert list(pool.map(lambda _: lab.get_port(sandbox, 8000).status_code, range(4))) == [200] * 4


def test_an_upgraded_connection_carries_bytes_both_ways(box):
    box.files.write("/tmp/echo", ECHO)
    box.commands.run("chmod +x /tmp/echo; nc -ll -p 8002 -e /tmp/echo", background=True)
    eventually(lambda: ":8002" in lab.out(box, "netstat -ltn"))
    with socket.create_connection(("127.0.0.1", httpx.URL(lab.URL).port), timeout=60) as client:
        head = f"GET / HTTP/1.1\r\nHost: {box.get_host(8002)}\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n"
        client.sendall(head.encode())
        reader = client.makefile("rb")
        assert b" 101 " in reader.readline()
        assert b"upgrade: websocket\r\n" in list(iter(reader.readline, b"\r\n"))
        for message in [b"\x81\x00one", b"two"]:
            client.sendall(message)
            assert reader.read(len(message)) == message


def test_another_address_than_loopback_needs_tls():
    assert "unencrypted" in sh("! timeout 60 smolder serve --listen 0.0.0.0:7481 2>&1")
    # The lab's clock may be behind this machine's, so the certificate has been valid for a long time.
    openssl = """openssl req -config /dev/null -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout -
        -subj /CN=localhost -addext subjectAltName=DNS:localhost -not_before 20200101000000Z"""
    pem = subprocess.check_output(openssl.split(), text=True)
    status = sh(f"""cd $(mktemp -d); trap 'kill $!; rm -r $PWD' EXIT
        echo '{pem}' > pem
        smolder serve --listen 0.0.0.0:7481 --tls-certificate pem --tls-key pem &>log &
        curl -s --retry 30 --retry-connrefused --retry-delay 1 --cacert pem -H 'X-API-Key: {lab.KEY}' \\
          -o body -w '%{{http_code}}' https://localhost:7481/sandboxes""")
    assert status == "200"


def test_a_proxy_for_tls_allows_plain_http_and_the_openapi_document_is_served():
    first_line = sh(f"""smolder serve --listen 0.0.0.0:7482 --behind-tls-proxy &>/dev/null & trap 'kill $!' EXIT
        curl -fs --retry 30 --retry-connrefused --retry-delay 1 -H 'X-API-Key: {lab.KEY}' \\
          127.0.0.1:7482/smolder/openapi.yaml | sed -n 1p""")
    assert first_line == "openapi: 3.1.0"
