# SPDX-License-Identifier: Apache-2.0
"""An agent with no relgate-specific code. It uses a model, a search tool and an MCP server.

With a prompt as its argument, it prints the answer. Without one, it serves HTTP on $PORT and
answers the prompt in each POST.
"""

import asyncio
import http.server
import json
import os
import sys
import urllib.parse
import urllib.request
from pathlib import Path
from typing import Any

from mcp import Client, StdioServerParameters
from openai import AsyncOpenAI

MAX_TURNS = 8
WEATHER = StdioServerParameters(
    command=sys.executable, args=[str(Path(__file__).with_name("weather.py"))]
)
SEARCH = {
    "name": "search",
    "description": "Search the web.",
    "parameters": {"type": "object", "properties": {"q": {"type": "string"}}, "required": ["q"]},
}


def search_web(q: str) -> str:
    url = "https://api.search.test/v1/q?" + urllib.parse.urlencode({"q": q})
    with urllib.request.urlopen(url, timeout=60) as response:
        return str(response.read().decode())


async def call_tool(server: Client, name: str, arguments: dict[str, Any]) -> str:
    if name == "search":
        return await asyncio.to_thread(search_web, arguments["q"])
    result = await server.call_tool(name, arguments)
    return "\n".join(part.text for part in result.content if part.type == "text")


async def answer_prompt(prompt: str) -> str:
    async with AsyncOpenAI() as model, Client(WEATHER) as server:
        functions = [SEARCH] + [
            {"name": tool.name, "description": tool.description, "parameters": tool.input_schema}
            for tool in (await server.list_tools()).tools
        ]
        messages: list[Any] = [{"role": "user", "content": prompt}]
        for _ in range(MAX_TURNS):
            completion = await model.chat.completions.create(
                model=os.environ.get("MODEL", "default"),
                messages=messages,
                tools=[{"type": "function", "function": function} for function in functions],
            )
            reply = completion.choices[0].message
            if not reply.tool_calls:
                return reply.content or ""
            messages.append(reply)
            for call in reply.tool_calls:
                arguments = json.loads(call.function.arguments)
                result = await call_tool(server, call.function.name, arguments)
                messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    raise RuntimeError(f"the model gave no answer in {MAX_TURNS} turns")


class Handler(http.server.BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        prompt = self.rfile.read(int(self.headers["Content-Length"])).decode()
        body = asyncio.run(answer_prompt(prompt)).encode()
        self.send_response(200)
        self.send_header("Content-Type", "text/plain; charset=utf-8")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


if __name__ == "__main__":
    if len(sys.argv) > 1:
        print(asyncio.run(answer_prompt(sys.argv[1])))
    else:
        http.server.HTTPServer(("127.0.0.1", int(os.environ["PORT"])), Handler).serve_forever()
