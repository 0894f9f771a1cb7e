# SPDX-License-Identifier: Apache-2.0
"""The programs that test_isolation.py runs in sandboxes.

sender changes shared kernel state, and receiver prints which changes it can observe. ordinary
checks that locks, watches and futexes on a sandbox's private files still work.

Usage: isolation.py sender|receiver|ordinary DIRECTORY [STATISTICS_PATH...]
"""

import contextlib
import ctypes
import errno
import fcntl
import json
import mmap
import os
import select
import signal
import socket
import struct
import sys
import threading
import time
from pathlib import Path

LOCK_OFFSET = 43210
LOCK_FORMAT = "hhqqi4x"
SYS_USTAT, SYS_FUTEX, SYS_CACHESTAT, FUTEX_WAIT, FUTEX_WAKE = 136, 202, 451, 0, 1
F_GET_RW_HINT, F_SET_RW_HINT, WRITE_LIFE_LONG = 1035, 1036, 4
MODIFY_EVENT, OPEN_EVENT, FAN_REPORT_FID, FAN_MARK_ADD = 0x2, 0x20, 0x200, 1
PR_SET_DUMPABLE = 4
TIMEOUT_SECONDS = 200
MAX_STATISTICS_FILES = 3000

libc = ctypes.CDLL(None, use_errno=True)
libc.mmap.restype = ctypes.c_void_p
directory = Path(sys.argv[2])


def check_result(result):
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def open_shared(name):
    return os.open(directory / name, os.O_RDONLY)


def call_lock_command(fd, command, lock_type, start=0, length=0):
    """Return the start of the conflicting range, for F_GETLK."""
    request = struct.pack(LOCK_FORMAT, lock_type, os.SEEK_SET, start, length, 0)
    return struct.unpack(LOCK_FORMAT, fcntl.fcntl(fd, command, request))[2]


def has_range_lock(fd, command=fcntl.F_GETLK):
    return call_lock_command(fd, command, fcntl.F_WRLCK) == LOCK_OFFSET


def has_flock(fd):
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    return False


def map_read_only(fd):
    return ctypes.c_void_p(libc.mmap(None, 4096, mmap.PROT_READ, mmap.MAP_SHARED, fd, 0))


def start_futex_waiter(fd):
    if not (pid := os.fork()):
        timeout = struct.pack("qq", TIMEOUT_SECONDS, 0)
        libc.syscall(SYS_FUTEX, map_read_only(fd), FUTEX_WAIT, 0, timeout)
        os._exit(0)
    return pid


def wake_futex_waiter(fd, attempt_count=20):
    """Return whether a child found a waiter; the call may kill that child."""
    if not (pid := os.fork()):
        address = map_read_only(fd)
        for _ in range(attempt_count):
            if libc.syscall(SYS_FUTEX, address, FUTEX_WAKE, 1) == 1:
                os._exit(0)
            time.sleep(0.1)
        os._exit(1)
    return os.waitpid(pid, 0)[1] == 0


def add_inotify_watch(path, events):
    fd = check_result(libc.inotify_init())
    check_result(libc.inotify_add_watch(fd, bytes(path), events))
    return fd


def add_fanotify_mark(path):
    fd = check_result(libc.fanotify_init(FAN_REPORT_FID, 0))
    events = ctypes.c_uint64(OPEN_EVENT)
    check_result(libc.fanotify_mark(fd, FAN_MARK_ADD, events, -1, bytes(path)))
    return fd


def is_readable(fd):
    return fd is not None and bool(select.select([fd], [], [], 0)[0])


def call_or_none(function, *arguments):
    with contextlib.suppress(OSError):
        return function(*arguments)


def read_sysinfo():
    """Return the fields of struct sysinfo that follow the uptime."""
    info = ctypes.create_string_buffer(112)
    check_result(libc.sysinfo(info))
    return info.raw[8:]


def read_free_space():
    """Return ustat() of each file system that has no device, such as a tmpfs."""
    status = ctypes.create_string_buffer(32)
    return [status.raw for minor in range(256) if libc.syscall(SYS_USTAT, minor, status) == 0]


def read_prefix(path):
    with open(path, "rb", buffering=0) as file:
        return file.read(4096)


def read_statistics():
    """Return the contents of every file below the paths given, except each process's own."""
    contents = {"sysinfo": read_sysinfo(), "ustat": read_free_space()}
    pending = sys.argv[3:]
    while pending and len(contents) < MAX_STATISTICS_FILES:
        path = pending.pop()
        if not os.path.isdir(path):
            contents[path] = call_or_none(read_prefix, path)
            continue
        for entry in call_or_none(os.scandir, path) or ():
            if not entry.is_symlink() and not (path == "/proc" and entry.name.isdigit()):
                pending.append(entry.path)
    return contents


def probe_page_cache():
    """Return the page cache queries that work, on descriptors that are known to support them."""
    status, memfd, eventfd = ctypes.create_string_buffer(40), os.memfd_create("own"), os.eventfd(1)
    results = {
        "cachestat": libc.syscall(SYS_CACHESTAT, memfd, bytes(16), status, 0) == 0,
        "nowait": call_or_none(os.preadv, eventfd, [bytearray(8)], -1, os.RWF_NOWAIT) == 8,
    }
    return [name for name, succeeded in results.items() if succeeded]


def run_sender():
    call_lock_command(open_shared("posix"), fcntl.F_SETLK, fcntl.F_RDLCK, LOCK_OFFSET, 1)
    call_lock_command(open_shared("ofd"), fcntl.F_OFD_SETLK, fcntl.F_RDLCK, LOCK_OFFSET, 1)
    call_lock_command(os.eventfd(0), fcntl.F_SETLK, fcntl.F_RDLCK, LOCK_OFFSET, 1)
    for fd in open_shared("flock"), os.open("/proc/self/ns/user", os.O_RDONLY), 0:
        fcntl.flock(fd, fcntl.LOCK_SH)
    call_or_none(fcntl.fcntl, open_shared("hint"), F_SET_RW_HINT, struct.pack("Q", WRITE_LIFE_LONG))
    (directory / "watched/file").read_bytes()
    start_futex_waiter(open_shared("futex"))

    Path(f"/dev/shm/{os.getpid()}").write_bytes(bytes(1 << 20))
    resources = [b"x" * (32 << 20), *(socket.socket() for _ in range(50))]
    for _ in range(10):
        threading.Thread(target=time.sleep, args=[TIMEOUT_SECONDS], daemon=True).start()
    print("ready", len(resources), flush=True)
    time.sleep(TIMEOUT_SECONDS)


def run_receiver():
    inotify = call_or_none(add_inotify_watch, directory / "watched/file", OPEN_EVENT)
    fanotify = call_or_none(add_fanotify_mark, directory / "watched/file")
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGIO])
    call_or_none(fcntl.fcntl, open_shared("watched"), fcntl.F_NOTIFY, fcntl.DN_ACCESS)
    before = read_statistics()
    print("ready", flush=True)
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not (directory / "sent").exists() and time.monotonic() < deadline:
        time.sleep(0.2)
    after = read_statistics()

    expected_hint = struct.pack("Q", WRITE_LIFE_LONG)
    channels = {
        "posix lock": lambda: has_range_lock(open_shared("posix")),
        "ofd lock": lambda: has_range_lock(open_shared("ofd"), fcntl.F_OFD_GETLK),
        "eventfd lock": lambda: has_range_lock(os.eventfd(0)),
        "/proc/locks": lambda: str(LOCK_OFFSET) in Path("/proc/locks").read_text(),
        "flock": lambda: has_flock(open_shared("flock")),
        "namespace flock": lambda: has_flock(os.open("/proc/self/ns/user", os.O_RDONLY)),
        "/dev/null flock": lambda: has_flock(0),
        "write hint": lambda: (
            fcntl.fcntl(open_shared("hint"), F_GET_RW_HINT, bytes(8)) == expected_hint
        ),
        "inotify": lambda: is_readable(inotify),
        "fanotify": lambda: is_readable(fanotify),
        "dnotify": lambda: signal.SIGIO in signal.sigpending(),
        "futex": lambda: wake_futex_waiter(open_shared("futex")),
    }
    result = {
        "channels": {name: bool(call_or_none(probe)) for name, probe in channels.items()},
        "page_cache_probes": probe_page_cache(),
        "changed_statistics": sorted(path for path in before if before[path] != after.get(path)),
        "read_all_statistics": len(before) < MAX_STATISTICS_FILES,
    }
    print(json.dumps(result))


def use_sqlite():
    import sqlite3

    writer, reader = (sqlite3.connect("/tmp/own.db", timeout=0) for _ in range(2))
    writer.executescript("PRAGMA journal_mode=WAL; CREATE TABLE t(x); INSERT INTO t VALUES(1)")
    assert reader.execute("SELECT x FROM t").fetchall() == [(1,)]
    read_only = sqlite3.connect(f"file:{directory}/shared.db?mode=ro", uri=True)
    assert read_only.execute("SELECT x FROM t").fetchall() == [(7,)]
    for name in "persist", "wal":
        read_only = sqlite3.connect(f"file:{directory}/{name}.db?mode=ro", uri=True)
        assert read_only.execute("SELECT x FROM t").fetchall() == [(7,)], name


def query_locks(locked_fd):
    """Check queries on a file of the sandbox's own that is locked, and on shared inodes."""
    request = struct.pack(LOCK_FORMAT, fcntl.F_WRLCK, os.SEEK_SET, 5, 6, 0)
    expected = struct.pack(LOCK_FORMAT, fcntl.F_UNLCK, os.SEEK_SET, 5, 6, 0)
    for command in fcntl.F_GETLK, fcntl.F_OFD_GETLK:
        assert has_range_lock(locked_fd, command)
        for fd in open_shared("posix"), os.eventfd(0), os.open("/proc/self/ns/user", os.O_RDONLY):
            assert fcntl.fcntl(fd, command, request) == expected
        for fd, argument, expected_errno in (
            (-1, request, errno.EBADF),
            (open_shared("posix"), None, errno.EFAULT),
            (open_shared("posix"), b"\x7f" * len(request), errno.EINVAL),
        ):
            assert libc.fcntl(fd, command, argument) == -1
            assert ctypes.get_errno() == expected_errno


def use_multiprocessing():
    import multiprocessing

    with multiprocessing.Pool(2) as pool:
        assert pool.map(abs, [-1, -2]) == [1, 2]


def run_ordinary():
    from concurrent.futures import ThreadPoolExecutor

    private_path = Path("/tmp/own")
    private_path.write_bytes(bytes(4096))
    inotify_fd = add_inotify_watch(private_path, OPEN_EVENT)
    first_fd, second_fd = os.open(private_path, os.O_RDWR), os.open(private_path, os.O_RDWR)
    assert is_readable(inotify_fd)
    assert not has_flock(first_fd) and has_flock(second_fd)
    call_lock_command(first_fd, fcntl.F_OFD_SETLK, fcntl.F_WRLCK, LOCK_OFFSET, 1)
    assert has_range_lock(second_fd, fcntl.F_OFD_GETLK)
    waiter = start_futex_waiter(first_fd)
    assert wake_futex_waiter(first_fd, 600) and os.waitpid(waiter, 0)[1] == 0

    fcntl.lockf(open_shared("posix"), fcntl.LOCK_SH)
    fcntl.flock(open_shared("flock"), fcntl.LOCK_SH)
    add_inotify_watch(directory, MODIFY_EVENT)
    use_sqlite()
    query_locks(second_fd)
    use_multiprocessing()

    dumpable_result = read_sysinfo()
    check_result(libc.prctl(PR_SET_DUMPABLE, 0))
    assert read_sysinfo() == dumpable_result
    with ThreadPoolExecutor() as executor:
        executor.submit(query_locks, second_fd).result()
    print(os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE // 1024)


{"sender": run_sender, "receiver": run_receiver, "ordinary": run_ordinary}[sys.argv[1]]()
