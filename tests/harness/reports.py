# SPDX-License-Identifier: Apache-2.0
"""Validate reports against the published schema, Documentation/report.schema.json."""

import functools
import json
from typing import Any

import jsonschema

from . import host


def _forbid_extra_properties(schema: dict[str, Any]) -> dict[str, Any]:
    return {**schema, "additionalProperties": False} if "properties" in schema else schema


@functools.cache
def _get_validator() -> jsonschema.Draft202012Validator:
    text = (host.ROOT / "Documentation/report.schema.json").read_text()
    jsonschema.Draft202012Validator.check_schema(json.loads(text))
    return jsonschema.Draft202012Validator(json.loads(text, object_hook=_forbid_extra_properties))


def validate(report: dict[str, Any]) -> dict[str, Any]:
    """Return report. Raises if it violates the schema or has a field that the schema lacks."""
    _get_validator().validate(report)
    return report
