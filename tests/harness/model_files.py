# SPDX-License-Identifier: Apache-2.0
"""Minimal files in the formats that a data volume may hold."""

import base64
import json
import struct
from collections.abc import Mapping

GGUF_STRING, GGUF_ARRAY, GGUF_INT8_TENSOR, GGUF_ALIGNMENT = 8, 9, 24, 32


def encode_safetensors(
    data: bytes = b"weights", metadata: Mapping[str, str] | None = None, header_size: int = 0
) -> bytes:
    """One tensor that holds data. The header is padded to header_size bytes."""
    tensor = {"dtype": "U8", "shape": [len(data)], "data_offsets": [0, len(data)]}
    entries = {"__metadata__": metadata or {"format": "pt"}, "weight": tensor}
    header = json.dumps(entries, ensure_ascii=False).encode().ljust(header_size)
    return struct.pack("<Q", len(header)) + header + data


def encode_gguf_string(text: str) -> bytes:
    return struct.pack("<Q", len(text.encode())) + text.encode()


def encode_gguf(
    data: bytes = b"weights", metadata: Mapping[str, str | list[str]] | None = None
) -> bytes:
    """One tensor that holds data."""
    entries = {"general.architecture": "llama", **(metadata or {})}
    header = b"GGUF" + struct.pack("<IQQ", 3, 1, len(entries))
    for key, value in entries.items():
        header += encode_gguf_string(key)
        if isinstance(value, str):
            header += struct.pack("<I", GGUF_STRING) + encode_gguf_string(value)
        else:
            header += struct.pack("<IIQ", GGUF_ARRAY, GGUF_STRING, len(value))
            header += b"".join(map(encode_gguf_string, value))
    header += encode_gguf_string("weight") + struct.pack("<IQIQ", 1, len(data), GGUF_INT8_TENSOR, 0)
    return header + bytes(-len(header) % GGUF_ALIGNMENT) + data


def encode_pem(label: str = "CERTIFICATE", der: bytes = b"\x30\x03\x02\x01\x00") -> bytes:
    body = base64.encodebytes(der).decode()
    return f"-----BEGIN {label}-----\n{body}-----END {label}-----\n".encode()
