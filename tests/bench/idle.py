# SPDX-License-Identifier: Apache-2.0
"""The memory of a sealed proxy's idle agent: all of its processes, and no app.

The seal hides each process's PSS. But if every other program is the same static busybox, the sum of
the agent's PSS equals the growth in the machine's anonymous and mapped pages. That includes the few
pages of the one prewarmed sandbox.
"""

import os

LIMIT_KB = 12_000
SCRIPT = f"""
    get_used_kb() {{
        cat /proc/sys/vm/stat_refresh
        awk '/^(AnonPages|Mapped):/ {{ sum += $2 }} END {{ print sum }}' /proc/meminfo
    }}
    cat >/tmp/policy.yaml <<EOF
role: proxy
apps: {{app: {{command: [/bin/busybox, httpd, -f, -p, "8080"], tools: [tool]}}}}
tools: {{tool: {{url: "https://tool.test/"}}}}
log: http://192.0.2.1/
EOF
    before=$(get_used_kb)
    relgatectl up /tmp/policy.yaml >/dev/null
    relgatectl seal >/dev/null
    timeout 120 sh -c 'until wget -qO /dev/null 127.0.0.1:7443/v1/evidence; do sleep 1; done' 2>&-
    echo "[\\"idle_memory\\", $(($(get_used_kb) - before)), {LIMIT_KB}]"
"""


def measure(requested):
    os.execv("/bin/busybox", ["sh", "-ec", SCRIPT])
