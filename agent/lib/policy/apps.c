// SPDX-License-Identifier: Apache-2.0
/* Reads and writes a policy's "apps" section. */
#include <ctype.h>
#include <stdlib.h>
#include <string.h>

#include "lib/base/lines.h"
#include "lib/base/text.h"

#include "private.h"

#define APPS_MAX 256
#define MODEL_PATH_MAX 255
#define PREWARM_MAX 1024
#define MEMORY_MIN (1ULL << 20)
#define MEMORY_MAX (1ULL << 50)
#define PROCESSES_MAX (1 << 21)
#define SECONDS_MAX (30 * 24 * 3600)

const struct rg_app rg_app_defaults = {
	.prewarm = 1,
	.memory_limit = 1ULL << 30,
	.process_limit = 1024,
};

/* A backend, such as an inference engine, may use the entire node. */
static const struct rg_app backend_defaults = {
	.backend = true,
	.prewarm = 1,
	.memory_limit = MEMORY_MAX,
	.process_limit = PROCESSES_MAX,
};

/* Appends a scalar to @user_data, a struct rg_strings. */
static int read_string(const struct rg_yaml_node *node, void *user_data)
{
	int err = rg_yaml_expect(node, RG_YAML_TEXT);

	if (!err)
		rg_strings_add(user_data, rg_strdup(node->text));
	return err;
}

static int read_command(const struct rg_yaml_node *node,
			struct rg_strings *command)
{
	if (node->kind != RG_YAML_LIST || !node->count ||
	    (node->children[0]->text && !node->children[0]->text[0]))
		return rg_yaml_set_error(
			node,
			"expected a program and its arguments, such as [python3, main.py]");
	return rg_yaml_for_each(node, RG_YAML_LIST, read_string, command);
}

static int read_env_variable(const struct rg_yaml_node *node, void *user_data)
{
	int err = rg_yaml_expect(node, RG_YAML_TEXT);

	if (err)
		return err;
	if (!rg_is_token(node->key, "_", RG_YAML_KEY_MAX) ||
	    isdigit((uint8_t)node->key[0]))
		return rg_yaml_set_error(
			node,
			"a variable's name is letters, digits and '_', with no digit first");
	rg_strings_add(user_data, rg_asprintf("%s=%s", node->key, node->text));
	return 0;
}

static int read_name(const struct rg_yaml_node *node, void *user_data)
{
	int err = read_string(node, user_data);

	return err ? err : rg_yaml_check_name(node, node->text);
}

/* Reads an app's "tools" or "workers" list. */
static int read_names(const struct rg_yaml_node *node,
		      const struct rg_policy *policy, struct rg_strings *names)
{
	if (rg_yaml_count_children(node) && policy->role != RG_ROLE_PROXY)
		return rg_yaml_set_error(node, "only 'role: proxy' may call %s",
					 node->key);
	return rg_yaml_for_each(node, RG_YAML_LIST, read_name, names);
}

static int check_tools_exist(const struct rg_yaml_node *list,
			     const struct rg_policy *policy)
{
	for (size_t i = 0; i < rg_yaml_count_children(list); i++)
		if (!rg_policy_find_tool(policy, list->children[i]->text))
			return rg_yaml_set_error(list->children[i],
						 "'tools' defines no tool '%s'",
						 list->children[i]->text);
	return 0;
}

static int read_memory(const struct rg_yaml_node *node, uint64_t *bytes)
{
	static const char units[] = "KMGT";
	int err = rg_yaml_expect(node, RG_YAML_TEXT);
	struct rg_span digits;
	const char *unit;
	uint64_t number;
	int shift = 0;

	if (err || !node)
		return err;
	digits = rg_span_from_str(node->text);
	unit = digits.len ? strchr(units, node->text[digits.len - 1]) : NULL;
	if (unit) {
		shift = 10 * (int)(unit - units + 1);
		digits.len--;
	}
	if (rg_parse_uint(digits, MEMORY_MAX >> shift, &number) ||
	    number << shift < MEMORY_MIN)
		return rg_yaml_set_error(
			node,
			"expected a size from 1M to 1024T, such as 512M or 2G");
	*bytes = number << shift;
	return 0;
}

static int read_limits(const struct rg_yaml_node *node, struct rg_app *app)
{
	int err;

	err = rg_yaml_check_keys(
		node, RG_YAML_NAMES("memory", "processes", "time"), 0);
	if (!err)
		err = read_memory(rg_yaml_get(node, "memory"),
				  &app->memory_limit);
	if (!err)
		err = rg_yaml_read_uint(rg_yaml_get(node, "processes"), 1,
					PROCESSES_MAX, &app->process_limit);
	if (!err)
		err = rg_yaml_read_uint(rg_yaml_get(node, "time"), 1,
					SECONDS_MAX, &app->time_limit);
	return err;
}

bool rg_device_path_is_accelerator(const char *path)
{
	/*
	 * /dev/dri/cardN and nvidia-modeset are omitted: they drive a display.
	 */
	static const struct {
		const char *name;
		bool numbered;
	} accelerators[] = {
		{ "/dev/accel/accel", true },
		{ "/dev/dri/renderD", true },
		{ "/dev/kfd", false },
		{ "/dev/nvidia", true },
		{ "/dev/nvidia-caps/nvidia-cap", true },
		{ "/dev/nvidia-uvm", false },
		{ "/dev/nvidia-uvm-tools", false },
		{ "/dev/nvidiactl", false },
	};

	for (size_t i = 0; i < ARRAY_SIZE(accelerators); i++) {
		struct rg_span rest = rg_span_from_str(path);
		uint64_t number;

		if (rg_span_skip_prefix(&rest, accelerators[i].name) &&
		    (accelerators[i].numbered ?
			     !rg_parse_uint(rest, UINT32_MAX, &number) :
			     !rest.len))
			return true;
	}
	return false;
}

static int read_device(const struct rg_yaml_node *node, void *user_data)
{
	const int err = read_string(node, user_data);

	if (!err && (strncmp(node->text, "/dev/", 5) != 0 ||
		     !rg_is_token(node->text + 5, "_-/", RG_YAML_KEY_MAX)))
		return rg_yaml_set_error(
			node, "expected a device, such as /dev/nvidia0");
	return err;
}

static bool is_valid_model_path(const char *path)
{
	return *path == '/' && rg_is_token(path, "/._-+", MODEL_PATH_MAX) &&
	       !strstr(path, "//") && !strstr(path, "/.") &&
	       path[strlen(path) - 1] != '/';
}

static int read_model(const struct rg_yaml_node *node, struct rg_model *model)
{
	rg_autobuf struct rg_buf digest = { 0 };
	const struct rg_yaml_node *path, *sha256;
	int err = rg_yaml_check_keys(node, RG_YAML_NAMES("path", "sha256"), 2);

	if (err || !node)
		return err;
	path = rg_yaml_get(node, "path");
	sha256 = rg_yaml_get(node, "sha256");
	err = rg_yaml_expect(path, RG_YAML_TEXT) ?:
		      rg_yaml_expect(sha256, RG_YAML_TEXT);
	if (err)
		return err;
	if (!is_valid_model_path(path->text))
		return rg_yaml_set_error(
			path,
			"expected a plain path such as /models/chat.gguf, of letters, digits and \"/._-+\"");
	if (rg_buf_decode_hex(&digest, rg_span_from_str(sha256->text)) ||
	    digest.len != RG_DIGEST_SIZE)
		return rg_yaml_set_error(sha256,
					 "expected 64 hexadecimal digits");
	model->path = rg_strdup(path->text);
	memcpy(model->digest, digest.data, RG_DIGEST_SIZE);
	return 0;
}

/* Reads "command" or "backend", and "devices". */
static int read_program(const struct rg_yaml_node *node,
			const struct rg_policy *policy, struct rg_app *app)
{
	const struct rg_yaml_node *command = rg_yaml_get(node, "command");
	const struct rg_yaml_node *backend = rg_yaml_get(node, "backend");
	const struct rg_yaml_node *devices = rg_yaml_get(node, "devices");

	if (!command == !backend)
		return rg_yaml_set_error(
			node, "an app needs either 'command' or 'backend'");
	if (command && rg_yaml_count_children(devices))
		return rg_yaml_set_error(
			devices,
			"only a backend may have devices, since they outlast a request");
	if (backend && policy->role != RG_ROLE_WORKER)
		return rg_yaml_set_error(
			backend, "only 'role: worker' may have a backend");
	if (backend && rg_yaml_get(node, "prewarm"))
		return rg_yaml_set_error(
			rg_yaml_get(node, "prewarm"),
			"a backend is always running; remove this");
	return read_command(command ?: backend, &app->command) ?:
		       rg_yaml_for_each(devices, RG_YAML_LIST, read_device,
					&app->devices);
}

static int read_app(const struct rg_yaml_node *node, void *user_data)
{
	struct rg_policy *policy = user_data;
	struct rg_app *app = &policy->apps[policy->app_count++];
	int err;

	err = rg_yaml_check_name(node, node->key);
	if (!err)
		err = rg_yaml_check_keys(
			node,
			RG_YAML_NAMES("command", "backend", "devices", "model",
				      "env", "prewarm", "tools", "workers",
				      "limits"),
			0);
	*app = !err && rg_yaml_get(node, "backend") ? backend_defaults :
						      rg_app_defaults;
	app->name = rg_strdup(node->key);
	if (!err)
		err = read_program(node, policy, app);
	for (size_t i = 0; !err && i < app->devices.count; i++)
		if (!rg_device_path_is_accelerator(app->devices.items[i]))
			policy->debug_device = app->devices.items[i];
	if (!err)
		err = read_model(rg_yaml_get(node, "model"), &app->model);
	if (!err)
		err = rg_yaml_for_each(rg_yaml_get(node, "env"), RG_YAML_MAP,
				       read_env_variable, &app->env);
	if (!err)
		err = rg_yaml_read_uint(rg_yaml_get(node, "prewarm"), 0,
					PREWARM_MAX, &app->prewarm);
	if (!err)
		err = read_names(rg_yaml_get(node, "tools"), policy,
				 &app->tools);
	if (!err)
		err = check_tools_exist(rg_yaml_get(node, "tools"), policy);
	if (!err)
		err = read_names(rg_yaml_get(node, "workers"), policy,
				 &app->workers);
	return err ? err : read_limits(rg_yaml_get(node, "limits"), app);
}

int rg_apps_read(const struct rg_yaml_node *node, struct rg_policy *policy)
{
	size_t count = rg_yaml_count_children(node);

	if (count > APPS_MAX)
		return rg_yaml_set_error(node, "more than %d apps", APPS_MAX);
	policy->apps = rg_zalloc((count + 1) * sizeof(*policy->apps));
	return rg_yaml_for_each(node, RG_YAML_MAP, read_app, policy);
}

static json_t *integer_unless_default(uint64_t value, uint64_t default_value)
{
	return value == default_value ? NULL : json_integer((json_int_t)value);
}

static json_t *env_to_json(const struct rg_strings *env)
{
	json_t *json = json_object();

	for (size_t i = 0; i < env->count; i++) {
		const char *variable = env->items[i];
		size_t len = strcspn(variable, "=");

		json_object_setn_new(json, variable, len,
				     json_string(variable + len + 1));
	}
	return json;
}

json_t *rg_model_to_json(const struct rg_model *model)
{
	if (!model->path)
		return NULL;
	return json_pack("{ssss}", "path", model->path, "sha256",
			 RG_HEX(model->digest));
}

json_t *rg_app_to_json(const struct rg_app *app)
{
	const struct rg_app *defaults = app->backend ? &backend_defaults :
						       &rg_app_defaults;
	json_t *json = json_object(), *limits = json_object();

	rg_canonical_put(limits, "memory",
			 integer_unless_default(app->memory_limit,
						defaults->memory_limit));
	rg_canonical_put(limits, "processes",
			 integer_unless_default(app->process_limit,
						defaults->process_limit));
	rg_canonical_put(limits, "time",
			 integer_unless_default(app->time_limit,
						defaults->time_limit));
	rg_canonical_put(json, "limits", limits);
	rg_canonical_put(json, app->backend ? "backend" : "command",
			 rg_strings_to_json(&app->command));
	rg_canonical_put(
		json, "devices",
		rg_canonical_sort_set(rg_strings_to_json(&app->devices)));
	rg_canonical_put(json, "model", rg_model_to_json(&app->model));
	rg_canonical_put(json, "env", env_to_json(&app->env));
	rg_canonical_put(json, "prewarm",
			 integer_unless_default(app->prewarm,
						defaults->prewarm));
	rg_canonical_put(
		json, "tools",
		rg_canonical_sort_set(rg_strings_to_json(&app->tools)));
	rg_canonical_put(
		json, "workers",
		rg_canonical_sort_set(rg_strings_to_json(&app->workers)));
	return json;
}

void rg_app_free(struct rg_app *app)
{
	free(app->name);
	free(app->model.path);
	rg_strings_free(&app->command);
	rg_strings_free(&app->devices);
	rg_strings_free(&app->env);
	rg_strings_free(&app->tools);
	rg_strings_free(&app->workers);
}

const struct rg_app *rg_policy_find_app(const struct rg_policy *policy,
					struct rg_span name)
{
	for (size_t i = 0; i < policy->app_count; i++)
		if (rg_span_equal_str(name, policy->apps[i].name))
			return &policy->apps[i];
	return NULL;
}
