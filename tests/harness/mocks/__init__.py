# SPDX-License-Identifier: Apache-2.0
"""Mocks of external services on the private network. Most are threads of this process."""

from .authority import Authority
from .dhcp import run_dhcp_server
from .dns import Dns
from .server import Server
from .tool import Call, Connection, Tool, echo

__all__ = ["Authority", "Call", "Connection", "Dns", "Server", "Tool", "echo", "run_dhcp_server"]
