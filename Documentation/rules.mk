# SPDX-License-Identifier: Apache-2.0
#
# The manual, in build/doc/html, and the man pages. Warnings are errors.

DOC_SOURCES := $(shell find Documentation -type f ! -name '*.pyc')

.PHONY: html man install-man
html: $(B)/doc/html.stamp
man: $(B)/doc/man.stamp
install: install-man

$(B)/doc/%.stamp: $(DOC_SOURCES)
	$(call print_step,SPHINX)
	$(Q)rm -rf $(B)/doc/$*
	$(Q)/usr/bin/python3 -m sphinx -q -E -W --keep-going -b $* \
		-D version=$(VERSION) -D release=$(VERSION) \
		-d $(B)/doc/$*.trees Documentation $(B)/doc/$*
	@touch $@

install-man: man
	for section in $(B)/doc/man/man?; do \
		install -D -m 644 -t $(DESTDIR)$(PREFIX)/share/man/$${section##*/} \
			$$section/* || exit; \
	done
