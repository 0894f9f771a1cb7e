# SPDX-License-Identifier: Apache-2.0
"""The tool that every proxy calls, and the peers: nginx and Squid."""

import contextlib
import subprocess
from pathlib import Path

from harness import host

from .meter import run_in_cgroup, run_shell

DIRECTORY = Path("/tmp/bench")
LOCAL_ADDRESS, PEER_ADDRESS, TOOL_NAME = "198.51.100.2", "198.51.100.1", "tool.test"
ROOT, ROOT_KEY = DIRECTORY / "root.pem", DIRECTORY / "root.key"
CERTIFICATE, KEY = DIRECTORY / "tool.pem", DIRECTORY / "tool.key"
CALL_BYTES = 1024
NGINX_PORT, NGINX_TLS_PORT, SQUID_PORT = 8080, 8443, 3128

SERVER_TLS = f"""
    ssl_certificate {CERTIFICATE}; ssl_certificate_key {KEY}; ssl_protocols TLSv1.3;
    ssl_conf_command Ciphersuites TLS_AES_128_GCM_SHA256;
"""


def wait_for_port(port, *namespace):
    listing = [*namespace, "ss", "-Hltun", f"sport = {port}"]
    host.wait_for(lambda: subprocess.check_output(listing), f"port {port}", 120)


def make_nginx_command(directory, name, http):
    """Return the command of a single nginx process that never closes a kept-alive connection."""
    settings = directory / f"{name}.conf"
    settings.write_text(f"""
        daemon off; master_process off; pid {directory}/{name}.pid;
        events {{}}
        http {{ keepalive_requests 1000000; keepalive_timeout 1h; {http} }}
    """)
    return ["nginx", "-e", "stderr", "-c", settings]


@contextlib.contextmanager
def run_tool(bulk_bytes):
    """Run a name server and a web server in a network namespace, across a veth pair."""
    DIRECTORY.mkdir(exist_ok=True)
    run_shell(f"""
        ip netns add tool
        ip link add bench1 type veth peer name eth0 netns tool
        ip address add {LOCAL_ADDRESS}/24 dev bench1
        ip link set bench1 addrgenmode none up
        ip -n tool address add {PEER_ADDRESS}/24 dev eth0
        ip -n tool link set eth0 addrgenmode none up
        new="openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes"
        $new -subj /CN=root -keyout {ROOT_KEY} -out {ROOT} 2>/dev/null
        $new -subj /CN={TOOL_NAME} -keyout {KEY} -out {CERTIFICATE} -CA {ROOT} -CAkey {ROOT_KEY} \
            -addext subjectAltName=DNS:{TOOL_NAME} -addext basicConstraints=CA:FALSE 2>/dev/null
        truncate -s {bulk_bytes} /run/bulk
    """)
    in_namespace = ["ip", "netns", "exec", "tool"]
    dnsmasq = ["dnsmasq", "-kC/dev/null", "--no-resolv", "--local-ttl=3600", "--local=/test/"]
    http_settings = f"""
        access_log off;
        server {{ listen unix:/run/tool.socket; return 200 {"r" * CALL_BYTES}; }}
        server {{
            listen 80; listen 443 ssl; {SERVER_TLS}
            # Proxy to a second server, so that the response waits for the request body.
            location /call {{ proxy_pass http://unix:/run/tool.socket; }}
            location / {{ return 404; }}
            location /bulk {{ root /run; }}
        }}
    """
    with (
        run_in_cgroup(
            "names", [*in_namespace, *dnsmasq, f"--host-record={TOOL_NAME},{PEER_ADDRESS}"]
        ),
        run_in_cgroup(
            "tool", [*in_namespace, *make_nginx_command(DIRECTORY, "tool", http_settings)]
        ),
    ):
        wait_for_port(53, *in_namespace)
        wait_for_port(443, *in_namespace)
        yield


@contextlib.contextmanager
def run_nginx(cgroup):
    """Run nginx as a proxy with a fixed upstream and a buffered access log."""
    http = f"""
        access_log {DIRECTORY}/nginx.log combined buffer=64k;
        upstream plain {{ server {PEER_ADDRESS}:80; keepalive 32; keepalive_requests 1000000; }}
        upstream tls {{ server {PEER_ADDRESS}:443; keepalive 32; keepalive_requests 1000000; }}
        proxy_http_version 1.1;
        proxy_set_header Connection "";
        proxy_set_header Host $host;
        server {{ listen 127.0.0.1:{NGINX_PORT}; location / {{ proxy_pass http://plain; }} }}
        server {{
            listen 127.0.0.1:{NGINX_TLS_PORT} ssl; {SERVER_TLS}
            proxy_buffering off; proxy_buffer_size 256k; proxy_buffers 4 256k;
            proxy_ssl_protocols TLSv1.3; proxy_ssl_name {TOOL_NAME};
            proxy_ssl_verify on; proxy_ssl_trusted_certificate {ROOT};
            location / {{ proxy_pass https://tls; }}
        }}
    """
    with run_in_cgroup(cgroup, make_nginx_command(DIRECTORY, "nginx", http)):
        wait_for_port(NGINX_TLS_PORT)
        yield


@contextlib.contextmanager
def run_squid(cgroup):
    """Run Squid with an allow-list, no cache, a buffered access log and TLS interception."""
    directory = DIRECTORY / "squid"
    run_shell(f"install -d -o proxy {directory}")
    (directory / "squid.conf").write_text(f"""
        http_port 127.0.0.1:{SQUID_PORT} ssl-bump tls-cert={ROOT} tls-key={ROOT_KEY}
        sslcrtd_program /usr/lib/squid/security_file_certgen
        sslcrtd_children 1 startup=1
        tls_outgoing_options cafile={ROOT} default-ca=off
        acl hello at_step SslBump1
        ssl_bump peek hello
        ssl_bump bump all
        acl tools dstdomain -n {TOOL_NAME}
        http_access allow tools
        http_access deny all
        server_pconn_for_nonretriable allow all
        cache deny all
        cache_mem 0
        via off
        forwarded_for delete
        client_db off
        pinger_enable off
        max_filedescriptors 1024
        dns_nameservers {PEER_ADDRESS}
        buffered_logs on
        access_log stdio:{directory}/access.log
        cache_log {directory}/cache.log
        pid_filename none
        visible_hostname bench
    """)
    with run_in_cgroup(cgroup, ["squid", "-N", "-f", directory / "squid.conf"]):
        wait_for_port(SQUID_PORT)
        yield
