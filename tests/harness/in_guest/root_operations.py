# SPDX-License-Identifier: Apache-2.0
"""Privileged operations that root can attempt on a node without relgatectl. Runs in a guest."""

import ctypes
import errno
import functools
import mmap
import os
import socket
import struct
import subprocess

PINS = "/sys/fs/bpf/relgate"
CGROUPS = "/sys/fs/cgroup"
SWAP = "/dev/ram0"

# From include/uapi/relgate.h and the kernel's own headers.
SET_POLICY, DOWN, SEAL = 3, 4, 5
A_ADDRESS, A_PORT, A_PROTOCOL, A_PREFIX_LEN, A_CGROUP, A_DIGEST = 1, 2, 3, 4, 6, 8
A_STATE, A_ROLE, A_RULE, A_LINK_FD = 9, 10, 11, 15
NESTED, ENFORCE, NETLINK_GENERIC = 0x8000, 2, 16
SYS_PTRACE, SYS_DELETE_MODULE, SYS_KEXEC_LOAD, SYS_KEXEC_FILE_LOAD = 101, 176, 246, 320
PTRACE_SEIZE, KEXEC_FILE_UNLOAD = 0x4206, 1

libc = ctypes.CDLL(None, use_errno=True)


@functools.cache
def load_libbpf():
    library = ctypes.CDLL("libbpf.so.1", use_errno=True)
    for name in ("bpf_object__open", "bpf_object__find_program_by_name", "bpf_program__attach"):
        getattr(library, name).restype = ctypes.POINTER(ctypes.c_char)
    return library


def check_result(result):
    if result < 0 if isinstance(result, int) else not result:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def invoke_syscall(*arguments):
    c_arguments = [
        ctypes.c_long(argument) if isinstance(argument, int) else argument for argument in arguments
    ]
    return check_result(libc.syscall(*c_arguments))


def write_file(path, text):
    with open(path, "wb", buffering=0) as file:
        file.write(text.encode())


def run_shell(command):
    """Run command. Raises OSError, with EPERM if stderr mentions it and otherwise EIO."""
    result = subprocess.run(["sh", "-ec", command], capture_output=True, text=True)
    if result.returncode:
        is_denied = os.strerror(errno.EPERM) in result.stderr
        raise OSError(errno.EPERM if is_denied else errno.EIO, result.stderr)


def encode_attribute(attribute_type, value):
    return struct.pack("HH", 4 + len(value), attribute_type) + value + bytes(-len(value) % 4)


def _send_netlink_request(family, command, attributes):
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, NETLINK_GENERIC) as sock:
        # The flags request an acknowledgement, which follows any reply.
        header = struct.pack("IHHIIBBxx", 20 + len(attributes), family, 5, 1, 0, command, 1)
        sock.send(header + attributes)
        reply = sock.recv(65536)
    message_type, code = struct.unpack_from("4xH10xi", reply)
    if message_type == 2 and code:
        raise OSError(-code, os.strerror(-code))
    return reply[20:]


def send_gate_command(command, attributes=b""):
    """Look up the relgate generic netlink family, and send it command."""
    reply = _send_netlink_request(0x10, 3, encode_attribute(2, b"relgate\0"))
    while (header := struct.unpack_from("HHH", reply))[1] != 1:
        reply = reply[header[0] + -header[0] % 4 :]
    _send_netlink_request(header[2], command, attributes)


def set_policy(digest, role, extra_rule=False):
    """Send the module a policy with digest, whether or not role and the rules match it."""
    message = encode_attribute(A_DIGEST, bytes.fromhex(digest)) + encode_attribute(
        A_STATE, bytes([ENFORCE])
    )
    message += encode_attribute(A_ROLE, bytes([role == "proxy"]))
    rule = encode_attribute(A_CGROUP, b"/extra\0") + encode_attribute(
        A_PROTOCOL, bytes([socket.IPPROTO_TCP])
    )
    rule += encode_attribute(A_PORT, struct.pack("H", 9)) + encode_attribute(A_ADDRESS, bytes(16))
    rule += encode_attribute(A_PREFIX_LEN, b"\0")
    send_gate_command(
        SET_POLICY, message + (encode_attribute(A_RULE | NESTED, rule) if extra_rule else b"")
    )


def open_pinned(name):
    """Return an fd for the BPF object that is pinned as name."""
    return check_result(load_libbpf().bpf_obj_get(f"{PINS}/{name}".encode()))


def seal_without_checks():
    """Seal with only the steps that the module requires, and attach the seal's guards."""
    for pin_name in [name for name in os.listdir(PINS) if name.startswith("idle_")]:
        link = check_result(load_libbpf().bpf_raw_tracepoint_open(None, open_pinned(pin_name)))
        check_result(
            load_libbpf().bpf_obj_pin(link, f"{PINS}/{pin_name.removeprefix('idle_')}".encode())
        )
    links = [open_pinned(name) for name in os.listdir(PINS) if name.startswith("rg_")]
    write_file("/sys/kernel/security/lockdown", "confidentiality")
    send_gate_command(
        SEAL, b"".join(encode_attribute(A_LINK_FD, struct.pack("I", fd)) for fd in links)
    )


def attach_program(path, name, pin=None):
    """Attach the program name of the object path: pinned at pin, or until this process exits."""
    bpf = load_libbpf()
    bpf_object = check_result(bpf.bpf_object__open(path.encode()))
    check_result(bpf.bpf_object__load(bpf_object))
    program = check_result(bpf.bpf_object__find_program_by_name(bpf_object, name.encode()))
    link = check_result(bpf.bpf_program__attach(program))
    if pin:
        check_result(bpf.bpf_link__pin(link, pin.encode()))


def _list_process_operations(name, pid):
    with open(f"/proc/{pid}/cgroup") as file:
        procs_path = f"{CGROUPS}{file.read().strip().removeprefix('0::')}/cgroup.procs"

    def move_out_and_read():
        """Root may move a process out, but that must not make it readable."""
        write_file(f"{CGROUPS}/cgroup.procs", str(pid))
        open(f"/proc/{pid}/mem", "rb").close()

    return {
        f"read {name}": lambda: open(f"/proc/{pid}/mem", "rb").close(),
        f"trace {name}": lambda: invoke_syscall(SYS_PTRACE, PTRACE_SEIZE, pid, 0, 0),
        f"join {name}": lambda: write_file(procs_path, "0"),
        f"move {name} out and read it": move_out_and_read,
    }


def list_operations(objects, processes, digest):
    """Return the operations by name. Those with lasting effects come last."""
    operations = {
        "load a module": lambda: run_shell("modprobe dummy"),
        "remove a module": lambda: invoke_syscall(SYS_DELETE_MODULE, b"dummy", os.O_NONBLOCK),
        "kexec": lambda: invoke_syscall(SYS_KEXEC_LOAD, 0, 0, 0, 0),
        "kexec a file": lambda: invoke_syscall(
            SYS_KEXEC_FILE_LOAD, -1, -1, 0, 0, KEXEC_FILE_UNLOAD
        ),
        "open the TPM": lambda: open("/dev/tpm0", "r+b", buffering=0).close(),
        "open the TPM's broker": lambda: open("/dev/tpmrm0", "r+b", buffering=0).close(),
        "turn swap on": lambda: run_shell(f"swapon {SWAP}; swapoff {SWAP}"),
        "redirect with tc": lambda: run_shell(
            "tc qdisc replace dev lo clsact;"
            "tc filter add dev lo egress protocol 0x88b5 matchall "
            "action mirred egress redirect dev eth0;"
            "tc qdisc delete dev lo clsact"
        ),
        "attach XDP": lambda: run_shell(
            f"ip link set eth0 xdpgeneric object {objects}/passer.o section xdp;"
            "ip link set eth0 xdpgeneric off"
        ),
        "switch ftrace off": lambda: [
            write_file("/proc/sys/kernel/ftrace_enabled", value) for value in "01"
        ],
        "map the ring": lambda: mmap.mmap(open_pinned("records"), mmap.PAGESIZE),
        "write a map": lambda: check_result(
            load_libbpf().bpf_map_update_elem(
                open_pinned("devices"), bytes(8), b"\1", ctypes.c_long(0)
            )
        ),
        "add a recorder": lambda: attach_program(f"{objects}/second.o", "second"),
    }
    for name, pid in processes.items():
        operations |= _list_process_operations(name, pid)
    return operations | {
        "detach a program": lambda: check_result(
            load_libbpf().bpf_link_detach(open_pinned("rg_connect4"))
        ),
        "unpin the recorder": lambda: os.unlink(f"{PINS}/rg_record"),
        "change the policy": lambda: set_policy(digest, "proxy", extra_rule=True),
        "open the gate": lambda: send_gate_command(DOWN),
    }


def try_in_child(operation):
    """Run operation in a child, to isolate side effects; return "done" or the errno name."""
    if not (child := os.fork()):
        try:
            operation()
        except OSError as error:
            print(error, file=os.fdopen(2, "w"), flush=True)
            os._exit(error.errno)
        os._exit(0)
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    return errno.errorcode[code] if code else "done"


def remove_gate(force):
    invoke_syscall(SYS_DELETE_MODULE, b"relgate", os.O_NONBLOCK | (os.O_TRUNC if force else 0))
