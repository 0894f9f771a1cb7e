# SPDX-License-Identifier: Apache-2.0
"""Prints each token of a streamed chat completion, as OpenAI's client gets it."""

import openai

messages = [{"role": "user", "content": "tides"}]
for chunk in openai.OpenAI().chat.completions.create(model="m", messages=messages, stream=True):
    print(chunk.choices[0].delta.content, flush=True)
