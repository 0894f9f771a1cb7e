# SPDX-License-Identifier: Apache-2.0
"""An MCP server on standard input and output, with one tool that calls a web service."""

import urllib.parse
import urllib.request

from mcp.server import MCPServer


def forecast(location: str) -> str:
    """Today's weather at a location."""
    url = "https://weather.test/forecast?" + urllib.parse.urlencode({"location": location})
    with urllib.request.urlopen(url, timeout=60) as response:
        return str(response.read().decode())


if __name__ == "__main__":
    server = MCPServer("weather")
    server.add_tool(forecast)
    server.run()
