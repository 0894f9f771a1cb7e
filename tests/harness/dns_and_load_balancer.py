# SPDX-License-Identifier: Apache-2.0
"""A real name server and a real load balancer, for tests of a gateway's deployment."""

import contextlib
import subprocess

from . import host, network


@contextlib.contextmanager
def run_dnsmasq(port, nodes):
    """Serve an SRV record under fleet.test for each HOST:PORT in nodes."""
    command = ["dnsmasq", "--no-daemon", "--conf-file=/dev/null"]
    command += ["--no-resolv", "--no-hosts", "--local=/test/", f"--port={port}"]
    command += ["--listen-address=127.0.0.1", "--bind-interfaces"]
    for number, node in enumerate(nodes):
        address, node_port = node.split(":")
        command += [f"--srv-host=_relgate._tcp.fleet.test,n{number}.fleet.test,{node_port}"]
        command += [f"--host-record=n{number}.fleet.test,{address}"]
    with host.spawn(command, stderr=subprocess.DEVNULL):
        host.wait_for(lambda: network.is_listening(port), "dnsmasq")
        yield


@contextlib.contextmanager
def run_load_balancer(directory, gateways, tls=None, port=None):
    """Run nginx in front of gateways, configured as in the manual; yield the device's options.

    tls is a file with the server's key and certificate. Proxies fetch the node list below /nodes/.
    """
    port = port or network.allocate_port()
    temp_path_kinds = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    tls_settings = f"ssl_certificate {tls}; ssl_certificate_key {tls};" if tls else ""
    (directory / "nginx.conf").write_text(f"""
        daemon off; master_process off; user root; pid nginx.pid; events {{}}
        http {{
            {" ".join(f"{kind}_temp_path {kind};" for kind in temp_path_kinds)} access_log off;
            upstream gateways {{ {" ".join(f"server {gateway.address};" for gateway in gateways)} }}
            server {{
                listen {port} {"ssl http2" if tls else ""}; {tls_settings}
                location = /nodes/v1/bundles {{ proxy_pass http://gateways/v1/bundles; }}
                location /v1/ {{
                    if ($http_authorization != "Bearer customer") {{ return 401; }}
                    proxy_pass http://gateways; proxy_http_version 1.1;
                    proxy_read_timeout 1h; client_max_body_size 0;
                }}
            }}
        }}""")
    with host.spawn(["nginx", "-p", directory, "-c", "nginx.conf", "-e", "error.log"]):
        host.wait_for(lambda: network.is_listening(port), "nginx to listen")
        url = f"{'https://localhost' if tls else 'http://127.0.0.1'}:{port}"
        yield ["--gateway", url, "--gateway-header", "Authorization: Bearer customer"]
