# SPDX-License-Identifier: Apache-2.0
"""The test harness: guests, their private network and mocks, for tests, benchmarks and the demo."""
