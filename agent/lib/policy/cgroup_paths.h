/* SPDX-License-Identifier: Apache-2.0 */
/* The cgroup paths that a policy's rules refer to. */
#ifndef RELGATE_POLICY_CGROUP_PATHS_H
#define RELGATE_POLICY_CGROUP_PATHS_H

#include <uapi/relgate.h>

/* The cgroup2 mount point. A rule's cgroup is relative to it. */
#define RG_CGROUP_MOUNT "/sys/fs/cgroup"
/* Has a child for each agent process, and "sandboxes/" with one per request. */
#define RG_CGROUP "/" RELGATE_CGROUP_AGENT

#endif
