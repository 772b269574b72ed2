"""Floods every channel from a privileged container to its host at once, and prints the name of each flood as it begins."""

import os
import socket
import threading


def fill(path):
    with open(path, "wb", buffering=0) as file:
        while True:
            file.write(os.urandom(1 << 16))


def small_files(directory):
    for _ in range(100):
        with open(f"{directory}/{os.urandom(8).hex()}", "w") as file:
            os.setxattr(file.fileno(), "user.a", bytes(1000))


def denied_packets():
    with socket.socket(type=socket.SOCK_DGRAM) as sender:
        for port in range(1024, 2048):
            sender.sendto(bytes(1000), ("10.9.0.1", port))


def connect_to_host():
    with socket.socket(socket.AF_VSOCK) as caller:
        caller.connect((socket.VMADDR_CID_HOST, 1024))


def console():
    with open("/dev/kmsg", "w") as log:
        log.write("<0>" + "flood " * 100)


def memory():
    if os.fork() == 0:
        os.execvp("tail", ["tail", "/dev/zero"])
    os.wait()


FLOODS = {
    "upper": lambda: fill("/fill"),
    "volume": lambda: fill("/v/fill"),
    "drive": lambda: fill("/d/fill"),
    "inodes": lambda: (small_files("/tmp"), small_files("/d")),
    "saves": lambda: (os.utime("/tmp"), os.sync()),
    "output": lambda: os.write(2, bytes(4096)),
    "packets": denied_packets,
    "vsock": connect_to_host,
    "console": console,
    "memory": memory,
}


def repeat(name, flood):
    os.write(1, f"<{name}>".encode())
    while True:
        try:
            flood()
        except OSError:
            pass


with open("/proc/sys/kernel/printk_devkmsg", "w") as setting:
    setting.write("on\n")
for item in FLOODS.items():
    threading.Thread(target=repeat, args=item).start()
