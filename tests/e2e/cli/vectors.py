# SPDX-License-Identifier: Apache-2.0
"""External test vectors, from the directory that RELGATE_VECTORS names."""

import os
from pathlib import Path

import pytest

VECTORS_DIRECTORY = os.environ.get("RELGATE_VECTORS")


def find_vectors(pattern):
    """Return a pytest parameter for each vector that matches pattern, or one skipped parameter."""
    if not VECTORS_DIRECTORY:
        return [pytest.param(None, marks=pytest.mark.skip("RELGATE_VECTORS is not set"))]
    paths = sorted(Path(VECTORS_DIRECTORY).glob(pattern))
    assert paths, f"{VECTORS_DIRECTORY} has no {pattern}"
    return [pytest.param(path, id=path.stem) for path in paths]
