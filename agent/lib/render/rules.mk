# SPDX-License-Identifier: Apache-2.0

# The compiler's list of dependencies leaves out what the assembler includes.
$(B)/obj/agent/lib/render/page.o: agent/lib/render/page.css
