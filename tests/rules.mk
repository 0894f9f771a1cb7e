# SPDX-License-Identifier: Apache-2.0
#
# "make lint". Each check leaves a stamp, so only changed files are looked at
# again. "make lint FILES='agent/lib/base/url.c tests/e2e'" checks only those files
# and directories, and builds no more than they need.

LINT := $(B)/lint
FETCH := tools/packaging/fetch

# Too common a name to take from the environment.
ifeq ($(origin FILES),environment)
FILES :=
endif

$(foreach name,$(FILES),$(if $(wildcard $(name)),,$(error $(name) does not exist)))
sources = $(shell find $(1) -type f \
	! -name '*.mod.c' ! -name '*.pyc' ! -name '*.o' ! -name '*.ko')
LINT_FILES := $(call sources,$(or $(FILES),$(wildcard \
	.ci kernel bpf include agent tools tests Documentation)))
scripts = $(shell awk '/^\#!.*$(1)/ { print FILENAME } { nextfile }' $(LINT_FILES) </dev/null)

LINT_C := $(filter %.c %.h,$(LINT_FILES))
LINT_KERNEL := $(filter kernel/% include/uapi/%,$(LINT_C))
LINT_TIDY := $(filter-out kernel/% bpf/% %.bpf.c,$(filter %.c,$(LINT_C)))
LINT_SHELL := $(sort $(filter %.sh %.bash,$(LINT_FILES)) $(call scripts,sh$$))
LINT_PYTHON := $(sort $(filter %.py,$(LINT_FILES)) $(call scripts,python))
LINT_TYPED := $(filter-out tests/%,$(LINT_PYTHON))

.PHONY: lint lint-format lint-tidy lint-kernel lint-shell lint-python lint-ruff \
	lint-licences lint-layers lint-kernel-doc
lint: lint-format lint-shell lint-python lint-licences lint-layers lint-kernel-doc lint-kernel \
	$(if $(filter Documentation/%,$(LINT_FILES)),html) lint-tidy
lint-format: $(LINT_C:%=$(LINT)/%.format)
lint-tidy: $(LINT_TIDY:%=$(LINT)/%.tidy)
lint-kernel: $(LINT_KERNEL:%=$(LINT)/%.checkpatch) \
	$(if $(filter kernel/%,$(LINT_KERNEL)),$(LINT)/module.sparse)
lint-shell: $(LINT_SHELL:%=$(LINT)/%.shellcheck)
lint-python: $(if $(LINT_PYTHON),lint-ruff) $(LINT_TYPED:%=$(LINT)/%.mypy)

ifeq ($(MAKECMDGOALS)$(FILES)$(filter -j%,$(MAKEFLAGS)),lint)
MAKEFLAGS += -j$(shell nproc) --keep-going --output-sync
endif

stamp = @mkdir -p $(@D) && touch $@

$(LINT)/%.format: % .clang-format
	$(Q)clang-format --dry-run --Werror $<
	$(stamp)

# clang-tidy is slow, so a pass is also remembered, for all checkouts, under the
# digest of everything that it read.
TIDY_PASSES := $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/relgate/tidy
TIDY_SETTINGS := .clang-tidy tests/.clang-tidy

$(LINT)/%.c.tidy: %.c $(TIDY_SETTINGS)
	$(call print_step,TIDY)
	@mkdir -p $(@D) $(TIDY_PASSES)
	$(Q)$(CC) $(RG_CPPFLAGS) $(TIDY_FLAGS) -M -MP -MT $@ -MF $@.d $<
	$(Q)pass=$(TIDY_PASSES)/$$({ echo $(RG_CPPFLAGS); sha256sum $< $(TIDY_SETTINGS) \
		$(wildcard $(<D)/.clang-tidy) \
		$$(command -v clang-tidy) $$(sed -n 's/:$$//p' $@.d); } | sha256sum | cut -c-64); \
	test -e $$pass || { clang-tidy --quiet $< -- $(RG_CPPFLAGS) $(TIDY_FLAGS) \
		-fno-caret-diagnostics && touch $$pass; }
	$(stamp)
-include $(wildcard $(LINT_TIDY:%=$(LINT)/%.tidy.d))

# Compiling these sources generates the skeletons that they include.
LINT_SKELETAL := $(shell grep -ls '\.skel\.h' $(filter agent/% tools/%,$(LINT_TIDY)) /dev/null)
$(LINT_SKELETAL:%=$(LINT)/%.tidy): $(LINT)/%.c.tidy: | $(B)/obj/%.o
$(LINT)/tests/kselftest/%.tidy: private TIDY_FLAGS = \
	-isystem $$($(FETCH) source)/tools/testing/selftests

$(LINT)/%.checkpatch: %
	$(Q)$$($(FETCH) source)/scripts/checkpatch.pl --no-tree --strict --quiet \
		--show-types --file $<
	$(stamp)

# sparse runs in a copy, because Kbuild writes beside the sources.
$(LINT)/module.sparse: Kbuild $(call sources,$(wildcard kernel) include/uapi)
	$(call print_step,SPARSE)
	$(Q)rm -rf $(LINT)/module && mkdir -p $(LINT)/module
	$(Q)cp --parents $^ $(LINT)/module
	+$(Q)$(MAKE) -s -C $$($(FETCH) 6.1)/build M=$(abspath $(LINT)/module) \
		C=2 CF=-Wsparse-error modules >$@.log 2>&1 || { cat $@.log; false; }
	$(Q)! grep -E '(warning|error):' $@.log
	$(stamp)

$(LINT)/%.shellcheck: %
	$(Q)shellcheck --external-sources $<
	$(stamp)

lint-ruff:
	$(Q)$$($(FETCH) venv)/bin/ruff check --quiet $(LINT_PYTHON)
	$(Q)$$($(FETCH) venv)/bin/ruff format --quiet --diff $(LINT_PYTHON)

$(LINT)/%.mypy: %
	$(Q)/usr/bin/python3 -m mypy --strict --follow-imports=silent \
		--ignore-missing-imports --no-error-summary --cache-dir=$@-cache $<
	$(stamp)

lint-licences:
	$(Q)! grep -L SPDX-License-Identifier Makefile $(LINT_C) $(LINT_SHELL) $(LINT_PYTHON) | \
		sed 's/$$/: no SPDX-License-Identifier line/' | grep .

lint-layers:
	$(Q)tests/lint/layers $(filter agent/% tools/%,$(LINT_C))

lint-kernel-doc:
	$(Q)tests/lint/kernel-doc $(filter-out tests/%,$(filter %.h,$(LINT_C)))
