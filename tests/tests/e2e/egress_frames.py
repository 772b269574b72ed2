"""Sends hand-made frames from a guest's eth0 to the MAC address in its argument. Each frame ends with its own name."""

import fcntl
import socket
import struct
import sys
import termios
import time

link = socket.socket(socket.AF_PACKET, socket.SOCK_RAW)
link.bind(("eth0", 0))
own_mac, gateway_mac = link.getsockname()[4], bytes.fromhex(sys.argv[1].replace(":", ""))
OTHER_MAC = bytes([2, 0, 0, 0, 0, 9])
ALLOWED, DENIED, DENIED_6 = "10.99.0.1", "10.99.0.2", "2001:db8:99::2"


def own_address(family, peer):
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect((peer, 7))
        return probe.getsockname()[0]


OWN, OWN_6 = own_address(socket.AF_INET, ALLOWED), own_address(socket.AF_INET6, DENIED_6)


def ipv4(destination, payload, source=OWN, protocol=17, fragment=0, options=b"", number=1):
    size = 20 + len(options)
    header = struct.pack("!BBHHHBBH", 0x40 | size // 4, 0, size + len(payload), number, fragment, 64, protocol, 0)
    header += socket.inet_aton(source) + socket.inet_aton(destination) + options
    checksum = -sum(struct.unpack(f"!{size // 2}H", header)) % 0xFFFF
    return b"\x08\x00" + header[:10] + checksum.to_bytes(2) + header[12:] + payload


def ipv6(destination, payload, source=OWN_6, protocol=17):
    addresses = b"".join(socket.inet_pton(socket.AF_INET6, address) for address in (source, destination))
    return b"\x86\xdd" + struct.pack("!IHBB", 6 << 28, len(payload), protocol, 255) + addresses + payload


def udp(data, port=7):
    return struct.pack("!4H", 4000, port, 8 + len(data), 0) + data


def arp(sender):
    return struct.pack("!3H2BH", 0x806, 1, 0x800, 6, 4, 2) + own_mac + socket.inet_aton(sender) + bytes(10)


def advertisement(target):
    return bytes([136]) + bytes(7) + socket.inet_pton(socket.AF_INET6, target)


FRAMES = {
    "denied": lambda name: ipv4(DENIED, udp(name)),
    "denied-6": lambda name: ipv6(DENIED_6, udp(name)),
    "other-port": lambda name: ipv4(ALLOWED, udp(name, 8)),
    "bare-ack": lambda name: ipv4(DENIED, struct.pack("!HHIIBBHI", 7, 7, 1, 1, 0x50, 0x10, 1, 0) + name, protocol=6),
    "echo-reply": lambda name: ipv4(DENIED, bytes(8) + name, protocol=1),
    "tunnel": lambda name: ipv4(DENIED, name, protocol=47),
    "later-fragment": lambda name: ipv4(DENIED, udp(name), fragment=1, number=2),
    "fragment-6": lambda name: ipv6(DENIED_6, struct.pack("!BBHI", 17, 0, 0, 1) + udp(name), protocol=44),
    "source-route": lambda name: ipv4(ALLOWED, udp(name), options=bytes([131, 7, 4]) + socket.inet_aton(DENIED) + b"\0"),
    "routing-header": lambda name: ipv6(DENIED_6, bytes([17]) + bytes(7) + udp(name), protocol=43),
    "vlan": lambda name: b"\x81\x00\x00\x00" + ipv4(DENIED, udp(name)),
    "two-vlans": lambda name: b"\x81\x00\x00\x00" * 2 + ipv4(DENIED, udp(name)),
    "not-ip": lambda name: b"\x88\xb5" + name,
    "spoofed": lambda name: ipv4(ALLOWED, udp(name), source="10.9.0.99"),
    "spoofed-6": lambda name: ipv6(DENIED_6, udp(name), source="fd00:9::99"),
    "spoofed-mac": lambda name: ipv4(ALLOWED, udp(name)),
    "spoofed-arp": lambda name: arp("10.9.0.99") + name,
    "spoofed-neighbour": lambda name: ipv6("fd00:9::1", advertisement("fd00:9::99") + name, protocol=58),
    # The router alert option sends this frame through the shim, like the slowest of the others, so it arrives last.
    "allowed": lambda name: ipv4(ALLOWED, udp(name), options=bytes([148, 4, 0, 0])),
}
for name, build in FRAMES.items():
    link.send(gateway_mac + (OTHER_MAC if name == "spoofed-mac" else own_mac) + build(f"<<{name}>>".encode()))
    # The guest's queueing discipline reorders frames of different flows, so each must have left before the next is sent.
    while any(fcntl.ioctl(link, termios.TIOCOUTQ, bytes(4))):
        time.sleep(0.001)
