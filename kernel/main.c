// SPDX-License-Identifier: GPL-2.0-only
/* Module entry points, and the state that all files share. */
#include <linux/module.h>

#include "grant.h"

DEFINE_MUTEX(relgate_lock); /* see relgate.h */
DEFINE_PER_CPU(struct relgate_counters, relgate_counters);
struct workqueue_struct *relgate_wq;

u64 relgate_counter_read(enum relgate_counter index)
{
	long sum = 0;
	int cpu;

	for_each_possible_cpu(cpu)
		sum += READ_ONCE(per_cpu(relgate_counters, cpu).values[index]);
	return sum;
}

static int __init relgate_init(void)
{
	int err;

	/* Ordered, because each work item takes relgate_lock or runs rarely. */
	relgate_wq = alloc_ordered_workqueue("relgate", 0);
	if (!relgate_wq)
		return -ENOMEM;
	err = relgate_grants_init();
	if (err)
		goto err_workqueue;
	err = nf_register_sockopt(&relgate_sockopts);
	if (err)
		goto err_grants;
	err = genl_register_family(&relgate_family);
	if (err)
		goto err_sockopts;
	return 0;

err_sockopts:
	nf_unregister_sockopt(&relgate_sockopts);
err_grants:
	relgate_grants_exit();
err_workqueue:
	destroy_workqueue(relgate_wq);
	return err;
}

/* A policy pins the module, so the gate is on here only at a forced removal. */
static void __exit relgate_exit(void)
{
	genl_unregister_family(&relgate_family);
	nf_unregister_sockopt(&relgate_sockopts);
	mutex_lock(&relgate_lock);
	relgate_policy_clear();
	mutex_unlock(&relgate_lock);

	relgate_seal_exit();
	relgate_verdicts_exit();
	relgate_requests_exit();
	relgate_grants_exit();
	destroy_workqueue(relgate_wq);
}

module_init(relgate_init);
module_exit(relgate_exit);

MODULE_DESCRIPTION("Default-deny egress gate with recorded grants");
MODULE_LICENSE("GPL");
