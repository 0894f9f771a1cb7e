// SPDX-License-Identifier: Apache-2.0
/* Locates the device's trust file and state directory. */
#include <stdlib.h>

#include "commands.h"

/* The XDG Base Directory rules: a relative value counts as none. */
static char *get_user_path(const char *variable,
			   const char *default_subdirectory, const char *name)
{
	const char *directory = getenv(variable), *home = getenv("HOME");

	if (directory && *directory == '/')
		return rg_asprintf("%s/relgate/%s", directory, name);
	if (home && *home)
		return rg_asprintf("%s/%s/relgate/%s", home,
				   default_subdirectory, name);
	rg_set_error(-ENOENT,
		     "cannot choose a directory for %s: set HOME or %s", name,
		     variable);
	return NULL;
}

char *device_get_state_path(const char *name)
{
	return get_user_path("XDG_STATE_HOME", ".local/state", name);
}

int device_load_trust(const char *path, struct rg_trust **trust)
{
	rg_autofree char *default_path = NULL;
	int err;

	if (!path)
		path = getenv("RELGATE_TRUST");
	if (path && *path)
		return rg_trust_load(path, trust);
	default_path =
		get_user_path("XDG_CONFIG_HOME", ".config", "trust.yaml");
	err = default_path ? rg_trust_load(default_path, trust) : -ENOENT;
	return err == -ENOENT ?
		       rg_prefix_error(err,
				       "name a trust file with --trust FILE") :
		       err;
}
