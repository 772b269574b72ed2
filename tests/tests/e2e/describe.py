"""Prints a line for each file under ROOT/TOP, and for ROOT, with all the metadata that an image gives the file."""

import hashlib
import os
import stat
import sys


def describe(path: bytes, shown: bytes, groups: dict[tuple[int, int], bytes]) -> None:
    try:
        status = os.lstat(path)
    except FileNotFoundError:
        return  # overlayfs lists a whiteout that hides nothing, and then has no such file.
    content: object = status.st_rdev
    if stat.S_ISREG(status.st_mode):
        with open(path, "rb") as file:
            content = hashlib.sha256(file.read()).hexdigest()
    elif stat.S_ISLNK(status.st_mode):
        content = os.readlink(path)
    names = sorted(os.listxattr(path, follow_symlinks=False))
    xattrs = [(name, os.getxattr(path, name, follow_symlinks=False).hex()) for name in names]
    is_directory = stat.S_ISDIR(status.st_mode)
    first_name = shown if is_directory else groups.setdefault((status.st_dev, status.st_ino), shown)
    facts = (oct(status.st_mode), status.st_uid, status.st_gid, content, xattrs, first_name)
    print(shown, status.st_mtime_ns, facts, sep="\t")
    if is_directory:
        for name in sorted(os.listdir(path)) if shown else [os.fsencode(sys.argv[2])]:
            describe(os.path.join(path, name), shown + b"/" + name, groups)


describe(os.fsencode(sys.argv[1]), b"", {})
