# SPDX-License-Identifier: Apache-2.0
$(B)/bin/relgate-image: private LDLIBS += -larchive -lkmod -lsquashfs
