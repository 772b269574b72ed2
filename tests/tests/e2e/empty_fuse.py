"""Mounts a FUSE filesystem at argv[1] and serves it until it is unmounted.

The filesystem has one empty directory, `source`. The kernel may cache nothing, so every lookup
hangs while this process is stopped.
"""
import ctypes, errno, os, stat, struct, sys

LOOKUP, FORGET, GETATTR, STATFS, INIT, INTERRUPT, BATCH_FORGET = 1, 2, 3, 17, 26, 36, 42
ROOT, SOURCE = 1, 2


def attributes(node):
    return struct.pack("6Q10I", node, 0, 0, 0, 0, 0, 0, 0, 0, stat.S_IFDIR | 0o755, 2, 0, 0, 0, 4096, 0)


def answer(opcode, node, body):
    """Returns an error number and the body of the reply."""
    if opcode == INIT:
        return 0, struct.pack("4I2HI", 7, 22, 0, 0, 0, 0, 4096)
    if opcode == LOOKUP and (node, body) == (ROOT, b"source\0"):
        return 0, struct.pack("4Q2I", SOURCE, 0, 0, 0, 0, 0) + attributes(SOURCE)
    if opcode == GETATTR:
        return 0, bytes(16) + attributes(node)
    if opcode == STATFS:
        return 0, bytes(80)
    return errno.ENOENT if opcode == LOOKUP else errno.ENOSYS, b""


device = os.open("/dev/fuse", os.O_RDWR)
options = f"fd={device},rootmode=40000,user_id=0,group_id=0,allow_other"
assert ctypes.CDLL(None).mount(b"empty", sys.argv[1].encode(), b"fuse", 0, options.encode()) == 0
print("mounted", flush=True)
while True:
    try:
        request = os.read(device, 1 << 17)
    except OSError:
        break
    _, opcode, unique, node = struct.unpack_from("2I2Q", request)
    if opcode not in (FORGET, INTERRUPT, BATCH_FORGET):
        error, body = answer(opcode, node, request[40:])
        os.write(device, struct.pack("IiQ", 16 + len(body), -error, unique) + body)
