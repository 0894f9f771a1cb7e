# SPDX-License-Identifier: Apache-2.0
"""A model in a report, and the parts of tools/demo --model that need no download or guest."""

import json
import shutil
import subprocess
import types

import pytest

from harness import attested, commands, fake_node, host, inference, reports

pytestmark = pytest.mark.unsanitized

MODEL = {"path": "/models/chat.gguf", "sha256": "5a" * 32}
APPS = {"llm": {"command": ["cat"], "model": MODEL}, "other": {"command": ["cat"]}}


def test_report_show_attested_policy_names_model(tmp_path):
    with attested.Operator(tmp_path) as operator:
        booted = [operator.create_node({"role": "worker", "apps": APPS}) for _ in range(2)]
        nodes = [operator.enter_context(fake_node.FakeNode(node)) for node in booted]
        device = commands.Device(operator, operator.enter_context(commands.run_gateway(*nodes)).url)
        result = device.request("http://llm/")
    models = [node["models"] for node in reports.validate(result.report)["candidates"]]
    assert models == [[MODEL | {"service": "llm"}]] * 2

    expected_text = f"{MODEL['path']}, declared as SHA-256 {MODEL['sha256']}"
    output = device.run("report", "show", result.path)[1].decode()
    # The node that declined the request ran no model on it.
    assert f"\nModel       llm: {expected_text}\n" in output and output.count(expected_text) == 1
    assert expected_text in device.run("report", "show", "--html", result.path)[1].decode()

    assert device.run("report", "verify", result.path)[0] == 0
    result.path.write_text(json.dumps(result.report).replace(MODEL["sha256"], "5b" * 32))
    assert device.run("report", "verify", result.path)[0] == 1


def test_demo_request_goes_through_relgate_serve(tmp_path, monkeypatch):
    with attested.Operator(tmp_path) as operator:
        node = operator.create_node({"role": "worker", "apps": {"assistant": APPS["llm"]}})
        gateway = commands.run_gateway(operator.enter_context(fake_node.FakeNode(node)))
        monkeypatch.setattr(inference, "GATEWAY", operator.enter_context(gateway).url)
        fleet = types.SimpleNamespace(directory=tmp_path, operator_setup=operator)
        result = inference.send_request(fleet, "Marée?".encode())
    assert (result.status, result.body.decode(), result.report["complete"]) == (0, "Marée?", True)
    assert "verified" in result.text and MODEL["sha256"] in result.text


@pytest.mark.parametrize(
    ("arguments", "status", "cause"),
    [
        (["--model", "absent.gguf"], 1, "No such file or directory: 'absent.gguf'"),
        (["--model", "text"], 1, "text is not a GGUF file"),
        (["--model", "A question?", "--llama-server", "text"], 1, "text is not a program"),
        (["--llama-server", "text"], 2, "goes with --model"),
    ],
)
def test_demo_invalid_option_is_named(tmp_path, arguments, status, cause):
    (tmp_path / "text").write_text("text")
    command = [host.ROOT / "tools/demo", *arguments]
    result = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path, timeout=120)
    assert (result.returncode, result.stdout) == (status, "") and cause in result.stderr


def test_demo_missing_llama_server_names_what_to_install(monkeypatch):
    monkeypatch.setattr(shutil, "which", lambda _: None)
    with pytest.raises(host.HarnessError, match="--llama-server, or install micromamba"):
        inference.find_artifacts(None, None)
