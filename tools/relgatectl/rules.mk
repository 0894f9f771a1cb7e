# SPDX-License-Identifier: Apache-2.0
#
# The systemd units, which installing does not enable, and the accounts.

UNIT_DIRECTORY ?= $(PREFIX)/lib/systemd/system

.PHONY: install-units install-accounts
install: install-units install-accounts

install-accounts:
	install -D -m 644 tools/relgatectl/systemd/relgate.sysusers \
		$(DESTDIR)$(PREFIX)/lib/sysusers.d/relgate.conf

install-units:
	install -d $(DESTDIR)$(UNIT_DIRECTORY)
	for unit in relgate-gate.service relgate.service; do \
		sed 's|@BIN@|$(PREFIX)/bin|' tools/relgatectl/systemd/$$unit.in | \
			install -m 644 /dev/stdin $(DESTDIR)$(UNIT_DIRECTORY)/$$unit || exit; \
	done
