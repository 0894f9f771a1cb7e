// SPDX-License-Identifier: Apache-2.0
/*
 * Escaping, templates and wording that the text and HTML renderers share. Every
 * string from a report reaches the output through write_escaped().
 */
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#include "lib/base/lines.h"
#include "lib/base/text.h"

#include "view.h"

#define SHORT_ID_LENGTH 12

static const size_t value_limits[] = {
	[RG_REPORT_SHORT] = 600,
	[RG_REPORT_FULL] = SIZE_MAX,
	[RG_REPORT_HTML] = (size_t)64 * 1024,
};

static void write_escaped(struct view *view, struct rg_span text)
{
	const char *markup = view->style == RG_REPORT_HTML ? "<>&\"'" : "";
	rg_autobuf struct rg_buf escaped = {};

	rg_buf_append_escaped(&escaped, text);
	for (const char *rest = rg_buf_to_str(&escaped); *rest;) {
		const size_t run = strcspn(rest, markup);

		fwrite(rest, 1, run, view->out);
		rest += run;
		if (*rest)
			fprintf(view->out, "&#%d;", *rest++);
	}
}

static void write_truncated(struct view *view, struct rg_span text, size_t max,
			    struct remainder remainder)
{
	struct rg_span visible = report_truncate_utf8(text, max), line;
	const size_t omitted = text.len - visible.len;

	/* In a terminal, a raw newline could forge a line of the report. */
	while (view->style == RG_REPORT_HTML &&
	       rg_span_split(&visible, '\n', &line)) {
		write_escaped(view, line);
		putc('\n', view->out);
	}
	write_escaped(view, visible);
	if (omitted || remainder.size || remainder.is_lower_bound)
		fprintf(view->out, "... (%s%" PRIu64 " more bytes)",
			remainder.is_lower_bound ? "at least " : "",
			omitted + remainder.size);
	view->shortened |= omitted != 0;
}

void view_write_text(struct view *view, struct rg_span text)
{
	write_truncated(view, text, value_limits[view->style],
			(struct remainder){});
}

void view_write_value(struct view *view, struct rg_span value,
		      size_t binary_max, struct remainder remainder)
{
	const bool has_limit = view->style != RG_REPORT_FULL;

	write_truncated(view, value,
			has_limit && !rg_is_utf8(value) ?
				binary_max :
				value_limits[view->style],
			remainder);
}

void view_write_count(struct view *view, json_int_t count, const char *noun)
{
	fprintf(view->out, "%lld %s%s", count, noun, count == 1 ? "" : "s");
}

static void write_size(struct view *view, json_int_t bytes)
{
	static const char *const units[] = { "KiB", "MiB", "GiB" };
	double size = (double)bytes / 1024;
	size_t unit = 0;

	for (; size >= 1024 && unit + 1 < ARRAY_SIZE(units); unit++)
		size /= 1024;
	if (bytes < 1024)
		view_write_count(view, bytes, "byte");
	else
		fprintf(view->out, "%.1f %s", size, units[unit]);
}

static void write_field(struct view *view, const json_t *value, char modifier)
{
	const struct rg_span text = report_to_span(value);
	const json_int_t number = json_integer_value(value);

	if (modifier == '*') {
		if (number > 1)
			fprintf(view->out, ", %lld times", number);
	} else if (modifier == '$') {
		write_size(view, number);
	} else if (json_is_integer(value)) {
		fprintf(view->out, "%lld", number);
	} else {
		view_write_text(view, modifier == '#' ?
					      report_truncate_utf8(
						      text, SHORT_ID_LENGTH) :
					      text);
	}
}

void view_write_template(struct view *view, const json_t *object,
			 const char *template_text)
{
	for (const char *open; (open = strchr(template_text, '{'));) {
		const char *name = open + 1 + (strchr("#*$", open[1]) != NULL);
		const char *close = strchr(open, '}');
		const struct rg_span address =
			report_get_string(object, "address");

		fwrite(template_text, 1, open - template_text, view->out);
		template_text = close + 1;
		if (*name != '@')
			write_field(view,
				    json_object_getn(object, name,
						     close - name),
				    open[1]);
		else if (memchr(address.data, ':', address.len))
			view_write_template(view, object, "[{address}]:{port}");
		else
			view_write_template(view, object, "{address}:{port}");
	}
	fputs(template_text, view->out);
}

const char *view_get_result_template(const json_t *call)
{
	if (report_field_is_set(call, "status"))
		return "{status}";
	return report_field_is_set(call, "protocol") ? "no response" :
						       "not sent";
}

const char *view_get_rule_template(const json_t *rule)
{
	if (report_field_equals(rule, "direction", "listen"))
		return "{cgroup} listens on {protocol} port {port}";
	return report_field_is_set(rule, "port") ?
		       "{cgroup} may reach {peer} on {protocol} port {port}" :
		       "{cgroup} may reach {peer} by {protocol}";
}

const char *view_get_peer_template(const json_t *peer)
{
	return report_field_is_set(peer, "rootSha256") ?
		       "server {@}, certificate {#leafSha256} under root {#rootSha256}" :
		       "server {@}, without TLS";
}

/*
 * Names the identity CA, because a verifier never sees the TPM and relies on
 * that CA for its kind.
 */
const char *view_get_tpm_template(const json_t *node)
{
	return report_field_is_set(node, "authority") ?
		       "{rootOfTrust} TPM according to authority {authority}" :
		       "{rootOfTrust} TPM according to its enrolment authority";
}

const char *view_get_witness_template(const json_t *trust)
{
	const json_int_t quorum = report_get_integer(trust, "witnesses");

	if (!quorum)
		return "{log} vouches for the releases, with no witness";
	return quorum == 1 ?
		       "{log} vouches for the releases, with 1 witness" :
		       "{log} vouches for the releases, with {witnesses} witnesses";
}

const char *view_get_firmware_template(const json_t *trust)
{
	return report_field_is_set(trust, "firmwarePinned") ?
		       "firmware is pinned" :
		       "firmware is not pinned";
}

const char *view_get_state_template(const json_t *candidate)
{
	if (report_field_equals(candidate, "state", "processed"))
		return "processed the request";
	if (report_field_equals(candidate, "state", "nack"))
		return "signed that it did not process it";
	return "gave no answer";
}

void view_write_withheld(struct view *view, const json_t *call,
			 void (*write)(struct view *view, const json_t *object,
				       const char *template_text))
{
	const json_t *credential = json_object_get(call, "credential");

	if (credential)
		write(view, credential,
		      report_field_is_set(credential, "header") ?
			      "credential {secret}, added by the node as header {header}" :
			      "credential {secret}, added by the node as parameter {query}");
	if (report_field_is_set(call, "dataset"))
		write(view, call,
		      "encrypted query to data set {dataset} ({$bodySize}, not recorded)");
}

void view_write_backend_denials(struct view *view,
				void (*write)(struct view *view,
					      const json_t *object,
					      const char *template_text))
{
	const json_t *call;

	if (report_field_is_set(view->json, "backendDenialsTotal"))
		write(view, view->json,
		      "{backendDenials} attempts by the shared backend during the request, {backendDenialsTotal} since boot");
	report_foreach(call, view->json, "workerCalls")
		if (report_field_is_set(call, "backendDenialsTotal"))
			write(view, call,
			      "{backendDenials} attempts by the shared backend of worker {#node} during a call, {backendDenialsTotal} since boot");
}

void view_write_warnings(struct view *view,
			 void (*write)(struct view *view,
				       struct rg_span message))
{
	const json_t *warning;
	size_t i;

	json_array_foreach(rg_report_get_warnings(view->report), i, warning)
		write(view, report_get_string(warning, "message"));
	if (view->verification == RG_REPORT_UNCHECKED &&
	    report_field_is_set(view->json, "attested"))
		write(view,
		      rg_span_from_str(
			      "The output is only what the file says: \"relgate report verify\" checks it."));
}

size_t view_count_missing_candidates(const struct view *view)
{
	const json_t *node;
	size_t count = 0;

	report_foreach(node, view->json, "candidates")
		count += report_field_equals(node, "state", "missing");
	return count;
}

void rg_report_print(FILE *out, const struct rg_report *report,
		     enum rg_report_style style,
		     enum rg_report_verification_status verification)
{
	rg_autofree char *rejection_reason = rg_strdup(rg_get_error());
	json_auto_t *printed_headers = json_object();
	json_auto_t *json = report_copy_display_json(report);
	struct view view = {
		.printed_headers = printed_headers,
		.out = out,
		.report = report,
		.json = json,
		.style = style,
		.verification = verification,
		.rejection_reason = rejection_reason,
	};

	if (style == RG_REPORT_HTML)
		render_print_page(&view);
	else
		render_print_text(&view);
}

void rg_report_append_text(struct rg_buf *out, const struct rg_report *report)
{
	rg_autofree char *text = NULL;
	size_t len;
	FILE *memory = open_memstream(&text, &len);

	if (memory)
		rg_report_print(memory, report, RG_REPORT_SHORT,
				RG_REPORT_JUST_BUILT);
	if (!memory || fclose(memory))
		rg_die("out of memory");
	rg_buf_append(out, RG_SPAN(text, len));
}
