# SPDX-License-Identifier: Apache-2.0
"""HTTP/1.1 framing for mock tools that write their responses byte by byte."""


def encode_chunk(data: bytes) -> bytes:
    """Return data as one chunk. Empty data encodes the last chunk, with no trailers."""
    return b"%x\r\n%s\r\n" % (len(data), data)
