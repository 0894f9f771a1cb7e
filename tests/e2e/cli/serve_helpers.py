# SPDX-License-Identifier: Apache-2.0
"""Helpers for tests of relgate serve."""

from harness import channel
from harness.malicious_gateway import ATTACKS

drop_final_entry = ATTACKS["cut the final entry"][0]


def fetch(client, method="GET", body=None, **headers):
    """Send one request; return (response, body). "_" in a header name becomes "-"."""
    client.request(method, "/v1/x", body, {k.replace("_", "-"): v for k, v in headers.items()})
    response = client.getresponse()
    return response, response.read()


def make_stream_app(chunks, **head):
    """An app that sends each chunk in a separate BODY frame."""

    def app(session):
        session.read_body()
        session.send_head(**head)
        for chunk in chunks:
            session.send(channel.BODY, chunk)
        session.send(channel.END)

    return app
