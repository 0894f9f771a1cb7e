# SPDX-License-Identifier: Apache-2.0
"""stream.py API URL: prints a real SDK's streamed tokens, and END at the API's final event."""

import sys

MESSAGES = [{"role": "user", "content": "tides"}]


def stream_chat(url):
    import openai

    chat = openai.OpenAI(base_url=f"{url}/v1", api_key="unused").chat.completions
    for chunk in chat.create(model="m", messages=MESSAGES, stream=True):
        yield chunk.choices[0].delta.content, bool(chunk.choices[0].finish_reason)


def stream_responses(url):
    import openai

    responses = openai.OpenAI(base_url=f"{url}/v1", api_key="unused").responses
    for event in responses.create(model="m", input=MESSAGES, stream=True):
        yield getattr(event, "delta", None), event.type == "response.completed"


def stream_messages(url):
    import anthropic

    messages = anthropic.Anthropic(base_url=url, api_key="unused").messages
    for event in messages.create(model="m", max_tokens=9, messages=MESSAGES, stream=True):
        yield getattr(getattr(event, "delta", None), "text", None), event.type == "message_stop"


for text, is_final in globals()[f"stream_{sys.argv[1]}"](sys.argv[2]):
    if text:
        print(text, flush=True)
    if is_final:
        print("END")
        break
