# SPDX-License-Identifier: Apache-2.0
"""relgate-image enrol, with software TPMs provisioned like hardware and cloud TPMs."""

import contextlib
import json
import subprocess

import pytest

from harness import operator_setup
from harness.commands import make_command, run_command
from harness.operator_setup import OperatorSetup, to_yaml

RSA_EK, ECC_EK = "0x01c00002", "0x01c0000a"
GOOGLE_AK, GOOGLE_TEMPLATE = "0x01c10002", "0x01c10003"
AZURE_AK, AZURE_HANDLE = "0x01c101d0", "0x81000003"
RESTRICTED_SIGNER = "fixedtpm|fixedparent|sensitivedataorigin|userwithauth|restricted|sign"


class Tpm:
    def __init__(self, state, tcti):
        self.state, self.tcti = state, tcti

    def run_tool(self, command, *arguments):
        run_command(f"tpm2_{command}", "-T", self.tcti, *arguments)
        run_command("tpm2_flushcontext", "-T", self.tcti, "-t")

    def write_nv_index(self, index, data):
        (self.state / "data").write_bytes(data)
        attributes = "ownerwrite|ownerread|authread|no_da"
        self.run_tool("nvdefine", "-C", "o", "-s", str(len(data)), "-a", attributes, index)
        self.run_tool("nvwrite", "-C", "o", "-i", self.state / "data", index)

    def make_signing_key(self, algorithm):
        """Create a cloud-style attestation key, and return its template."""
        options = ("-C", "e", "-G", algorithm, "-a", RESTRICTED_SIGNER, "-c", self.state / "key")
        self.run_tool("createprimary", *options, "--template-data", self.state / "template")
        self.run_tool(
            "readpublic", "-c", self.state / "key", "-f", "pem", "-o", self.public_key_path
        )
        return (self.state / "template").read_bytes()

    @property
    def public_key_path(self):
        return self.state / "public.pem"


class EnrolmentEnvironment(OperatorSetup):
    """An operator that trusts swtpm's CA, a hardware vendor and a cloud vendor."""

    def __init__(self, directory):
        super().__init__(directory)
        self.roots = {
            kind: operator_setup.make_signer(directory / kind) for kind in ("hardware", "cloud")
        }
        self.vendor.manufacture(directory / "first")
        trust = self.make_trust()
        trust["vendors"] += [{"kind": k, "root": r[0].read_text()} for k, r in self.roots.items()]
        self.trust_file.write_text(to_yaml(trust))

    def certify(self, kind, tpm):
        root, key = self.roots[kind]
        output_path = tpm.state / "certificate.der"
        issuer = (
            "-CA",
            root,
            "-CAkey",
            key,
            "-subj",
            "/CN=tpm",
            "-force_pubkey",
            tpm.public_key_path,
        )
        run_command("openssl", "x509", "-new", *issuer, "-outform", "der", "-out", output_path)
        return output_path.read_bytes()

    def list_log(self):
        return run_command("relgate-log", "list", "--all", self.log)

    def enrol(self, tpm, *options):
        enrolment = json.loads(run_command(*self.make_enrol_command(tpm.tcti, *options)))
        assert f"identity:{enrolment['identity']}" in self.list_log()
        return enrolment

    def get_refusal(self, tpm, *options, status=1):
        """Assert that enrolment exits with status and logs nothing. Return stderr."""
        before = self.list_log()
        command = self.make_enrol_command(tpm.tcti, *options)
        result = subprocess.run(command, capture_output=True, text=True)
        assert (result.returncode, result.stdout) == (status, "")
        assert self.list_log() == before
        return result.stderr


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    return EnrolmentEnvironment(tmp_path_factory.mktemp("enrolment"))


@pytest.fixture
def start_tpm(tmp_path_factory):
    with contextlib.ExitStack() as stack:

        def start(state=None):
            state = state or tmp_path_factory.mktemp("tpm")
            return Tpm(state, stack.enter_context(operator_setup.open_tcti(state)))

        yield start


def make_hardware_nv_data(environment, tpm, kind):
    tpm.run_tool(
        "createek", "-G", "ecc", "-c", tpm.state / "key", "-f", "pem", "-u", tpm.public_key_path
    )
    return {ECC_EK: environment.certify(kind, tpm)}


def make_google_nv_data(environment, tpm, kind):
    template = tpm.make_signing_key("ecc256:ecdsa-sha256:null")
    return {GOOGLE_TEMPLATE: template, GOOGLE_AK: environment.certify(kind, tpm)}


def make_azure_nv_data(environment, tpm, kind):
    tpm.make_signing_key("rsa2048:rsassa-sha256:null")
    tpm.run_tool("evictcontrol", "-C", "o", "-c", tpm.state / "key", AZURE_HANDLE)
    return {AZURE_AK: environment.certify(kind, tpm).ljust(1000, b"\0")}


def write_nv_indices(tpm, indices):
    for index, data in indices.items():
        tpm.write_nv_index(index, data)


def test_image_enrol_complete_chain_yields_stable_name(environment, start_tpm):
    tpm = start_tpm(environment.directory / "first")
    assert (
        "stops at /CN=swtpm-localca; give that certificate with --chain"
        in environment.get_refusal(tpm)
    )
    chain = environment.directory / "chain.pem"
    chain.write_text(
        environment.authority.read_text() + environment.vendor.intermediate.read_text()
    )
    first = environment.enrol(tpm, "--chain", chain, "--days", "1")
    second = environment.enrol(tpm, "--chain", chain)
    assert first["rootOfTrust"] == "software"
    assert first["node"] == second["node"] == first["identity"][:32]
    assert first["expires"] < second["expires"]


@pytest.mark.parametrize(
    ("make_nv_data", "kind"),
    [
        (make_hardware_nv_data, "hardware"),
        (make_google_nv_data, "cloud"),
        (make_azure_nv_data, "cloud"),
    ],
)
def test_image_enrol_chain_sets_kind_and_copied_chain_is_refused(
    environment, start_tpm, make_nv_data, kind
):
    original, clone = start_tpm(), start_tpm()
    certificates = make_nv_data(environment, original, kind)
    make_nv_data(environment, clone, kind)
    for tpm in (original, clone):
        write_nv_indices(tpm, certificates)
    assert environment.enrol(original)["rootOfTrust"] == kind
    assert "certificate is another TPM's" in environment.get_refusal(clone)


def test_image_enrol_copied_rsa_endorsement_certificate_is_refused(environment, start_tpm):
    original, clone = start_tpm(environment.directory / "first"), start_tpm()
    original.run_tool("nvread", RSA_EK, "-o", clone.state / "copy")
    clone.write_nv_index(RSA_EK, (clone.state / "copy").read_bytes())
    stderr = environment.get_refusal(clone, "--chain", environment.vendor.intermediate)
    assert "endorsement certificate is another TPM's" in stderr


def test_image_enrol_signing_key_from_hardware_vendor_is_refused(environment, start_tpm):
    tpm = start_tpm()
    write_nv_indices(tpm, make_google_nv_data(environment, tpm, "hardware"))
    assert "vouches only for endorsement keys" in environment.get_refusal(tpm)


def test_image_enrol_invalid_input_is_named_and_logs_nothing(environment, start_tpm, tmp_path):
    tpm = start_tpm()
    assert "holds no certificate" in environment.get_refusal(tpm)
    write_nv_indices(tpm, make_hardware_nv_data(environment, tpm, "hardware"))
    untrusted, key = operator_setup.make_signer(tmp_path / "untrusted")
    options = ("--authority", untrusted, "--authority-key", key)
    assert "none of the trust file's authorities" in environment.get_refusal(tpm, *options)
    assert "is not the key of" in environment.get_refusal(tpm, "--authority-key", key, status=2)
    assert "PEM certificates" in environment.get_refusal(tpm, "--chain", key, status=2)
    assert "--days takes" in environment.get_refusal(tpm, "--days", "0", status=2)
    assert "no TPM at" in environment.get_refusal(
        tpm, "--tcti", f"swtpm:path={tmp_path}/none", status=2
    )
    result = subprocess.run(make_command("relgate-image", "enrol"), capture_output=True, text=True)
    assert result.returncode == 2 and "--trust is needed" in result.stderr


def test_image_enrol_command_tcti_enrols_same_node(environment, start_tpm):
    tpm = start_tpm()
    write_nv_indices(tpm, make_hardware_nv_data(environment, tpm, "hardware"))
    relayed = environment.enrol(tpm, "--tcti", f"cmd:tpm2_send -T {tpm.tcti}")
    assert relayed["node"] == environment.enrol(tpm)["node"]
