"""Echoes on the ports 7 and 8, and serves DNS, over TCP and UDP. It runs in a network namespace of the lab."""

import socket
import struct
import threading

ADDRESSES = ["10.99.0.1", "10.99.0.2", "10.99.0.3", "10.99.0.53", "2001:db8:99::1", "2001:db8:99::2"]
NAMES = {
    b"one.test": ["10.99.0.1", "2001:db8:99::1"],
    b"two.test": ["10.99.0.2"],
    b"denied.many.test": ["10.99.0.3"],
    # This answer is too long for a datagram, so a client asks again over TCP.
    b"long.many.test": ["10.99.0.2"] * 100,
}


def resolve(query, limit=65535):
    end = query.index(0, 12)
    name = bytes(byte if byte > 32 else ord(".") for byte in query[13:end]).lower()
    (kind,) = struct.unpack_from("!H", query, end + 1)
    family = socket.AF_INET if kind == 1 else socket.AF_INET6
    found = [socket.inet_pton(family, text) for text in NAMES.get(name, []) if (":" in text) == (kind == 28)]
    records = b"".join(struct.pack("!HHHIH", 0xC00C, kind, 1, 1, len(data)) + data for data in found)
    if len(records) > limit:
        return query[:2] + struct.pack("!5H", 0x8380, 1, 0, 0, 0) + query[12 : end + 5]
    return query[:2] + struct.pack("!5H", 0x8180, 1, len(found), 0, 0) + query[12 : end + 5] + records


def serve_datagrams(server, port):
    while True:
        data, client = server.recvfrom(65535)
        server.sendto(resolve(data, 400) if port == 53 else data, client)


def serve_connection(client, port):
    with client, client.makefile("rb") as stream:
        while port == 53 and (length := stream.read(2)):
            answer = resolve(stream.read(int.from_bytes(length)))
            client.sendall(len(answer).to_bytes(2) + answer)
        while port != 53 and (data := client.recv(65535)):
            client.sendall(data)


def serve_connections(server, port):
    while True:
        threading.Thread(target=serve_connection, args=(server.accept()[0], port)).start()


for address in ADDRESSES:
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    for port in [53] if address.endswith(".53") else [7, 8]:
        datagrams = socket.socket(family, socket.SOCK_DGRAM)
        datagrams.bind((address, port))
        threading.Thread(target=serve_datagrams, args=(datagrams, port)).start()
        threading.Thread(target=serve_connections, args=(socket.create_server((address, port), family=family), port)).start()
