# SPDX-License-Identifier: Apache-2.0
"""A DHCP server for the shared guest."""

import contextlib
import subprocess
from pathlib import Path
from typing import Any

from .. import host, network


def run_dhcp_server(directory: Path) -> contextlib.AbstractContextManager[Any]:
    """Run a DHCP server that leases the guest its address, with a renewal time of 3 seconds."""
    dnsmasq = ["dnsmasq", "--no-daemon", "--conf-file=/dev/null", "--port=0", "--no-ping"]
    dnsmasq += [f"--interface={network.BRIDGE}", f"--dhcp-leasefile={directory}/leases"]
    dnsmasq += [f"--dhcp-range={network.GUEST},{network.GUEST},2m", "--dhcp-option=option:T1,3"]
    return host.spawn(dnsmasq, stderr=subprocess.DEVNULL)
