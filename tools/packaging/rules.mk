# SPDX-License-Identifier: Apache-2.0
#
# Bash completion, and "make deb", which leaves three packages in build/deb.

COMPLETIONS := $(DESTDIR)$(PREFIX)/share/bash-completion/completions
DEB_TREE := $(B)/deb/relgate-$(VERSION)
BUILD_DEPENDS = $(filter-out build-essential,$(shell \
	sed -n '/^. For build/,/^$$/{/^[a-z]/p}' tools/packaging/debian-packages))

.PHONY: install-completion deb
install: install-completion

install-completion:
	for name in $(filter-out relgated,$(notdir $(COMMANDS))); do \
		install -D -m 644 tools/packaging/completion.bash $(COMPLETIONS)/$$name || exit; \
	done

# In a copy, because debhelper wants debian/ at the top and writes beside it.
deb:
	$(Q)tools/packaging/install-packages --for build debhelper dh-dkms git lintian
	$(Q)rm -rf $(B)/deb && mkdir -p $(DEB_TREE)
	$(Q)git ls-files -z | xargs -0 cp -p --parents -t $(DEB_TREE)
	$(Q)mv $(DEB_TREE)/tools/packaging/debian $(DEB_TREE)
	$(Q)sed -i -e 's/@VERSION@/$(VERSION)/' -e "s/@DATE@/$$(git log -1 --format=%cD)/" \
		-e 's/@BUILD@/$(BUILD_DEPENDS:%=%,)/' $(DEB_TREE)/debian/changelog $(DEB_TREE)/debian/control
	$(Q)cd $(DEB_TREE) && MAKEFLAGS= dpkg-buildpackage --build=binary --no-sign
	$(Q)lintian --fail-on error,warning $(B)/deb/*.changes
