# SPDX-License-Identifier: Apache-2.0
"""How relgate-image's cost grows with a root's files, a model's bytes and a log's entries."""

import hashlib
import io
import os
import random
import tarfile
import tempfile
from collections.abc import Iterator
from pathlib import Path

from harness import images, operator_setup
from harness.commands import make_command

from .growth import Growth, main, measure_cpu_time

FILES, WEIGHT_MIB, ENTRIES = 10_000, 128, 1000
POLICY = {"role": "worker", "log": "http://192.0.2.1/", "infrastructure": [{"service": "dhcp"}]}


def create_source_archive(directory: Path, count: int, files_per_directory: int) -> Path:
    """Create a tar file of count small source files, in random order as on a real disk."""
    source = Path(tarfile.__file__).read_bytes()
    with tarfile.open(directory / "root.tar", "w") as archive:
        for number in random.Random(0).sample(range(count), count):
            content = b"# %d\n" % number + source[number % 1000 :][: number % 4000]
            info = tarfile.TarInfo(f"lib/{number // files_per_directory}/{number}.py")
            info.size = len(content)
            archive.addfile(info, io.BytesIO(content))
    return directory / "root.tar"


def create_weights(directory: Path, mebibytes: int) -> dict[str, str]:
    directory.mkdir()
    digest = hashlib.sha256()
    with (directory / "weights").open("wb") as file:
        for _ in range(mebibytes):
            file.write(block := os.urandom(1 << 20))
            digest.update(block)
    return {"path": "/models/weights", "sha256": digest.hexdigest()}


def build_and_measure(
    files: int = 1, files_per_directory: int = 50, mebibytes: int = 1, has_digest: bool = False
) -> tuple[float, float]:
    with tempfile.TemporaryDirectory(dir="/var/tmp") as name:
        directory = Path(name)
        root, policy, disk = (
            create_source_archive(directory, files, files_per_directory),
            directory / "policy",
            directory / "disk",
        )
        model = create_weights(directory / "models", mebibytes)
        images.add_program(directory / "app", images.BUSYBOX, "/bin/llm")
        images.make_world_accessible(directory / "app")
        app = {"command": ["llm"]} | ({"model": model} if has_digest else {})
        policy.write_text(operator_setup.to_yaml(POLICY | {"apps": {"llm": app}}))
        options = ("--root", directory / "app", "--volume", f"/models={directory}/models")
        build = images.make_build_command(root, policy, disk, *options)
        measure = ("relgate-image", "measure", disk)
        return measure_cpu_time(make_command(*build), runs=2), measure_cpu_time(
            make_command(*measure), runs=2
        )


def measure_enrol(entries: int) -> float:
    with tempfile.TemporaryDirectory() as name:
        operator, tpm = operator_setup.OperatorSetup(Path(name)), Path(name, "tpm")
        operator.enrol_new_tpm(tpm)
        for start in range(0, entries, ENTRIES):
            operator.publish(*(f"software:{n:064x}" for n in range(start, start + ENTRIES)))
        with operator_setup.open_tcti(tpm) as tcti:
            return measure_cpu_time(
                operator.make_enrol_command(tcti, "--chain", operator.vendor.intermediate)
            )


def measure_growth(factor: int) -> Iterator[Growth]:
    for typical_input, inputs in {
        f"{FILES:,} files": lambda n: {"files": n * FILES},
        "the same in one directory": lambda n: {
            "files": n * FILES,
            "files_per_directory": n * FILES,
        },
        f"{WEIGHT_MIB} MiB of weights": lambda n: {"mebibytes": n * WEIGHT_MIB},
        "the same, with a digest": lambda n: {"mebibytes": n * WEIGHT_MIB, "has_digest": True},
    }.items():
        costs = (build_and_measure(**inputs(n)) for n in (1, factor))
        for command, *pair in zip(("build", "measure"), *costs, strict=True):
            yield Growth(f"relgate-image {command}", typical_input, *pair)
    typical_input = f"a log of {ENTRIES:,} entries"
    yield Growth(
        "relgate-image enrol",
        typical_input,
        measure_enrol(ENTRIES),
        measure_enrol(factor * ENTRIES),
    )


if __name__ == "__main__":
    main(measure_growth)
