"""Prints those of its arguments that it can reach. Each is a host and a port, with a `/` between them.

A host that it cannot reach must give an error, and not a timeout.
"""

import socket
import sys


def echoes(host, port, kind):
    try:
        family, _, _, _, address = socket.getaddrinfo(host, port, type=kind)[0]
        with socket.socket(family, kind) as client:
            client.settimeout(60)
            client.connect(address)
            # A datagram of this size travels in fragments.
            client.send(bytes(4000))
            return bool(client.recv(4000))
    except TimeoutError:
        raise
    except OSError:
        return False


for argument in sys.argv[1:]:
    host, port = argument.split("/")
    tcp, udp = (echoes(host.encode(), port, kind) for kind in (socket.SOCK_STREAM, socket.SOCK_DGRAM))
    assert tcp == udp, (argument, tcp, udp)
    if tcp:
        print(argument)
