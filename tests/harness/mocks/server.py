# SPDX-License-Identifier: Apache-2.0
"""The base class of the mock servers."""

import socket
import socketserver
import threading
from typing import Any, Self

from .. import network


class Server(socketserver.ThreadingMixIn, socketserver.BaseServer):
    """Serves on IPv4 and IPv6 in the private network, for the duration of a with block."""

    address_family = socket.AF_INET6
    allow_reuse_address = True
    daemon_threads = True
    request_queue_size = 4096

    def __init__(self, port: int, handler: type) -> None:
        network.isolate()
        super().__init__(("::", port), handler)
        self.port: int = self.server_address[1]

    def __enter__(self) -> Self:
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()
        return self

    def __exit__(self, *exception: Any) -> None:
        self.shutdown()
        self.server_close()
