# SPDX-License-Identifier: Apache-2.0
"""A fake node that only holds streams open. It is a process so as to have its own fd limit.

It prints its port. Each stream gets one token at once, and another for each line on stdin.
"""

import resource
import selectors
import socket
import sys

TOKEN = b"t" * 1045
CHUNK = b"%x\r\n%s\r\n" % (len(TOKEN), TOKEN)


def main():
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    listener = socket.create_server(("0.0.0.0", 0), backlog=4096)
    print(listener.getsockname()[1], flush=True)
    selector, streams = selectors.DefaultSelector(), []
    for source in (listener, sys.stdin):
        selector.register(source, selectors.EVENT_READ)
    while events := selector.select(600):
        for source in (key.fileobj for key, _ in events):
            if source is listener:
                selector.register(listener.accept()[0], selectors.EVENT_READ)
            elif source is sys.stdin:
                if not sys.stdin.readline():
                    return
                for stream in streams:
                    stream.sendall(CHUNK)
            elif selector.unregister(source) and source.recv(1 << 16).startswith(b"POST"):
                source.sendall(b"HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n" + CHUNK)
                streams.append(source)
            else:
                with source:
                    source.sendall(b"HTTP/1.1 200 OK\r\ncontent-length: 1\r\n\r\nb")


if __name__ == "__main__":
    main()
