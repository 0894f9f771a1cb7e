// SPDX-License-Identifier: Apache-2.0
/*
 * The environment that directs an unmodified program to callout and dispatch.
 */
#include <stdlib.h>

#include "lib/node/layout.h"

#include "sandbox.h"

#define PROXY_URL "http://" SANDBOX_CALLOUT
#define NO_PROXY_HOSTS "localhost,127.0.0.1,::1,.worker"

#define JAVA_PROXY(scheme)                                             \
	"-D" scheme ".proxyHost=" SANDBOX_CALLOUT_ADDRESS " -D" scheme \
	".proxyPort=" SANDBOX_CALLOUT_PORT " "

static const char java_options[] = JAVA_PROXY("http") JAVA_PROXY(
	"https") "-Dhttp.nonProxyHosts=localhost|127.*|[::1]|*.worker "
		 "-Djavax.net.ssl.trustStore=" SANDBOX_JAVA_STORE;

static char *const default_variables[] = {
	("PATH=" RG_LAYOUT_COMMAND_PATH),
	"LANG=C.UTF-8",
	NULL,
};

static char *const identity_variables[] = {
	"HOME=" SANDBOX_HOME,
	"TMPDIR=" SANDBOX_HOME,
	"USER=sandbox",
	"LOGNAME=sandbox",
	NULL,
};

static char *const proxy_variables[] = {
	"HTTP_PROXY=" PROXY_URL,
	"http_proxy=" PROXY_URL,
	"HTTPS_PROXY=" PROXY_URL,
	"https_proxy=" PROXY_URL,
	"NO_PROXY=" NO_PROXY_HOSTS,
	"no_proxy=" NO_PROXY_HOSTS,
	"NODE_USE_ENV_PROXY=1",
	"SSL_CERT_FILE=" SANDBOX_CA,
	"CURL_CA_BUNDLE=" SANDBOX_CA,
	"REQUESTS_CA_BUNDLE=" SANDBOX_CA,
	"NODE_EXTRA_CA_CERTS=" SANDBOX_CA,
	"GIT_SSL_CAINFO=" SANDBOX_CA,
	"AWS_CA_BUNDLE=" SANDBOX_CA,
	"GRPC_DEFAULT_SSL_ROOTS_FILE_PATH=" SANDBOX_CA,
	NULL,
};

static void put_variables(char *const *variables)
{
	for (; variables && *variables; variables++)
		putenv(*variables);
}

/* Each group overrides those before it. */
void sandbox_set_environment(const struct sandbox_config *config)
{
	clearenv();
	put_variables(default_variables);
	put_variables(config->inherited_variables);
	put_variables(identity_variables);
	unsetenv("ALL_PROXY");
	unsetenv("all_proxy");
	if (current_process.policy->role == RG_ROLE_PROXY)
		put_variables(proxy_variables);
	if (config->app) {
		put_variables(config->app->env.items);
		putenv(rg_asprintf("PORT=%d", SANDBOX_APP_PORT));
	}
	/* Added to the app's own options, such as the size of its heap. */
	if (current_process.policy->role == RG_ROLE_PROXY)
		putenv(rg_asprintf("JAVA_TOOL_OPTIONS=%s %s",
				   getenv("JAVA_TOOL_OPTIONS") ?: "",
				   java_options));
}
