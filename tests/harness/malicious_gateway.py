# SPDX-License-Identifier: Apache-2.0
"""A malicious gateway and its attacks. The nodes may be guests or FakeNodes.

An attack takes an InterceptedRequest and returns the response for the device, as frames or bytes.
"""

import ipaddress

import cbor2

from . import log_relay, mocks, network
from .channel import encode_frame, split_frames
from .network import send_http_request


class InterceptedRequest:
    """A device's request, split into frames. nodes has the address of each wrap's candidate."""

    def __init__(self, body, nodes, previous):
        self.frames, self.nodes, self.previous = split_frames(body), nodes, previous
        self.wraps = cbor2.loads(self.frames[0][1:])[1]
        self.response = []

    def post(self, index, path, frames=None):
        """Post frames (default: the whole request) to candidate index; return status and body."""
        return send_http_request(
            self.nodes[index], path, b"".join(map(encode_frame, frames or self.frames))
        )

    def process(self, index, frames=None):
        """Have candidate index run the request; return the response's frames."""
        status, body = self.post(index, "/v1/request", frames)
        assert status == 200, body
        self.response = split_frames(body)
        return self.response

    def decline(self, index, hello=None):
        """Have candidate index decline the request; return its NACK as a list of frames."""
        status, body = self.post(index, "/v1/nack", [hello or self.frames[0]])
        assert status == 200, body
        return split_frames(body)

    def collect_nacks(self):
        """Return the NACK of every candidate but the first."""
        return [nack for index in range(1, len(self.nodes)) for nack in self.decline(index)]

    def make_forged_hello(self, index):
        """Return a hello whose only wrap is candidate index's, with one ciphertext bit flipped."""
        wrap = self.wraps[index]
        return b"\x01" + cbor2.dumps([1, [wrap[:-1] + bytes([wrap[-1] ^ 1])]])


class MaliciousGateway(mocks.Tool):
    """Lists the nodes at addresses, and passes each request to self.attack."""

    def __init__(self, addresses):
        super().__init__(handler=self._handle)
        self.url = f"http://{network.OUTSIDE}:{self.port}"
        self.addresses, self.attack, self.intercepted = addresses, forward_unchanged, None

    def _make_list_entry(self, address):
        host, port = address.split(":")
        packed = ipaddress.ip_address(f"::ffff:{host}").packed
        return [[packed, int(port)], send_http_request(address, "/v1/bundle")[1]]

    def _handle(self, call):
        if log_relay.get_log_path(call):
            log_relay.relay_log_file(call, send_http_request(self.addresses[0], "/v1/bundle")[1])
            return
        if call.method == "GET":
            call.reply(
                cbor2.dumps([1, [self._make_list_entry(address) for address in self.addresses]])
            )
            return
        self.intercepted = InterceptedRequest(
            call.body, call.get_header("relgate-nodes").split(", "), self.intercepted
        )
        try:
            response = self.attack(self.intercepted)
        except AssertionError as error:
            call.reply(f"the attack function failed: {error}".encode(), 500)
            raise
        call.reply(
            response if isinstance(response, bytes) else b"".join(map(encode_frame, response))
        )


def forward_unchanged(intercepted):
    """Behave as a correct gateway: the first candidate runs the request, the others decline."""
    return intercepted.collect_nacks() + intercepted.process(0)


def edit_response(edit):
    """Return an attack that applies edit to the first candidate's response frames.

    The frames are ACCEPT, at least three more, and the final entry.
    """
    return lambda intercepted: intercepted.collect_nacks() + edit(intercepted.process(0))


def flip_last_bit(data):
    return data[:-1] + bytes([data[-1] ^ 1])


def truncate_inside_frame(intercepted):
    return b"".join(map(encode_frame, forward_unchanged(intercepted)))[:-9]


def add_bytes(intercepted):
    return b"".join(map(encode_frame, forward_unchanged(intercepted))) + b"\0\0"


def replay_previous_response(intercepted):
    return intercepted.collect_nacks() + intercepted.previous.response


def substitute_previous_frame(intercepted):
    frames = intercepted.process(0)
    return (
        intercepted.collect_nacks() + frames[:1] + intercepted.previous.response[1:2] + frames[2:]
    )


def process_twice(intercepted):
    return intercepted.process(0) + intercepted.process(1)


def splice_two_responses(intercepted):
    return intercepted.process(0)[:2] + intercepted.process(1)[2:]


def decline_everywhere(intercepted):
    return intercepted.collect_nacks() + intercepted.decline(0)


def repeat_nack(intercepted):
    return intercepted.decline(1) * 2 + intercepted.process(0)


def alter_nack(intercepted):
    return [flip_last_bit(intercepted.decline(1)[0])] + intercepted.process(0)


def misattribute_nack(intercepted):
    """Attach candidate 0's signature to a NACK of candidate 1's wrap."""
    entry = cbor2.loads(intercepted.decline(0)[0][1:])[2]
    return [b"\x04" + cbor2.dumps([1, intercepted.wraps[1], entry])] + intercepted.process(1)


def decline_forged_wrap(intercepted):
    return intercepted.decline(1, intercepted.make_forged_hello(1)) + intercepted.process(0)


# Each attack, and text that the first problem in the resulting incomplete report must contain.
ATTACKS = {
    "drop": (edit_response(lambda f: f[:1] + f[2:]), "frame 0 does not decrypt"),
    "reorder": (edit_response(lambda f: [f[0], f[2], f[1], *f[3:]]), "frame 0 does not decrypt"),
    "repeat": (edit_response(lambda f: f[:2] + f[1:]), "frame 1 does not decrypt"),
    "change": (edit_response(lambda f: [*f[:-1], flip_last_bit(f[-1])]), "does not decrypt"),
    "change the nonce": (
        edit_response(lambda f: [flip_last_bit(f[0]), *f[1:]]),
        "frame 0 does not decrypt",
    ),
    "cut the final entry": (edit_response(lambda f: f[:-1]), "truncated in transit"),
    "cut in a frame": (truncate_inside_frame, "truncated in transit"),
    "add a frame": (edit_response(lambda f: f + f[-1:]), "a frame follows the final entry"),
    "add bytes": (add_bytes, "bytes follow the final entry"),
    "replay an old response": (replay_previous_response, "no wrap of this request"),
    "swap in an old frame": (substitute_previous_frame, "frame 0 does not decrypt"),
    "process twice": (process_twice, "two candidates processed the request"),
    "splice two answers": (splice_two_responses, "frame 1 does not decrypt"),
    "decline everywhere": (decline_everywhere, "truncated in transit"),
    "repeat a NACK": (repeat_nack, "has already declined"),
    "alter a NACK": (alter_nack, "the signature is not valid"),
    "pass off a NACK": (misattribute_nack, "the signature is not valid"),
    "decline a look-alike": (decline_forged_wrap, "a NACK: no wrap of this request"),
}


def check_attack(gateway, request, name):
    """Assert that ATTACKS[name] causes an incomplete report with the expected problem.

    request(*options) must send one request through gateway, as the device.
    """
    gateway.attack = forward_unchanged
    if not gateway.intercepted or "old" in name:
        control = request("--strict")
        assert control.status == 0, control.text
    gateway.attack, expected_problem = ATTACKS[name]
    result = request()
    assert (result.status, result.report["complete"]) == (1, False), result.text
    assert expected_problem in result.report["problems"][0]
    return result


def check_hidden_second_run(gateway, request):
    """Assert that a candidate that secretly ran the request too is reported as missing."""

    def attack(intercepted):
        intercepted.process(1)
        assert intercepted.post(1, "/v1/nack")[0] == 409
        return intercepted.process(0)

    gateway.attack = attack
    result = request("--strict")
    assert (result.status, result.report["allCandidatesAccounted"]) == (1, False), result.text
    assert [candidate["state"] for candidate in result.report["candidates"]][:2] == [
        "processed",
        "missing",
    ]
