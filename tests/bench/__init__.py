# SPDX-License-Identifier: Apache-2.0
"""The benchmarks. Each module's measure(requested) yields (name, relgate's cost, peer's cost)."""
