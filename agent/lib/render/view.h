/* SPDX-License-Identifier: Apache-2.0 */
/*
 * The output functions that the text and HTML renderers share. A report is
 * untrusted, so its strings are written only by these functions, which escape
 * them. A missing field reads as empty. Rendered text is never stored in a
 * report or verified.
 */
#ifndef RELGATE_RENDER_VIEW_H
#define RELGATE_RENDER_VIEW_H

#include "decode.h"
#include "render.h"

#define VIEW_OVER_BUDGET_TEXT \
	"Not fully decoded: over the limit on size or parts. The JSON file has every byte."

/* The state of one rendering. */
struct view {
	FILE *out;
	const struct rg_report *report;
	const json_t *json;
	enum rg_report_style style;
	enum rg_report_verification_status verification;
	const char *rejection_reason; /* for RG_REPORT_REJECTED */
	json_t *printed_headers; /* a set, for the short style */
	bool shortened; /* output that the full style has was omitted */
};

/**
 * view_write_value() - write a decoded value and the omitted byte count
 * @view: the view
 * @value: the bytes that were kept
 * @binary_max: the most to write if @value is not UTF-8
 * @remainder: the bytes that followed @value
 */
void view_write_value(struct view *view, struct rg_span value,
		      size_t binary_max, struct remainder remainder);

/**
 * view_write_text() - write escaped text, up to the style's length limit
 * @view: the view
 * @text: untrusted bytes; the number that is omitted is written too
 */
void view_write_text(struct view *view, struct rg_span text);

/**
 * view_write_template() - write a template, substituting an object's fields
 * @view: the view
 * @object: untrusted; may be NULL
 * @template_text: trusted, and written unescaped except for its placeholders
 *
 * The placeholders are:
 * - {name}: the field's value
 * - {#name}: the start of a digest or node name
 * - {*name}: ", N times" if the field exceeds 1
 * - {$name}: a size in bytes, with a unit
 * - {@}: the "address" and "port" fields
 */
void view_write_template(struct view *view, const json_t *object,
			 const char *template_text);

/**
 * view_write_count() - write a count and a noun, as in "1 call" or "2 calls"
 * @view: the view
 * @count: the count
 * @noun: the singular, which is not escaped
 */
void view_write_count(struct view *view, json_int_t count, const char *noun);

/**
 * view_write_withheld() - describe the parts of a call that are not recorded
 * @view: the view
 * @call: an item of "outboundCalls"
 * @write: called for a credential, and for a data set query
 */
void view_write_withheld(struct view *view, const json_t *call,
			 void (*write)(struct view *view, const json_t *object,
				       const char *template_text));

/**
 * view_write_backend_denials() - describe the denials of shared backends
 * @view: the view
 * @write: called for each backend with any denial since boot
 */
void view_write_backend_denials(struct view *view,
				void (*write)(struct view *view,
					      const json_t *object,
					      const char *template_text));

/**
 * view_write_warnings() - write the limits on what the report proves
 * @view: the view
 * @write: called with each warning, including one for an unverified file
 */
void view_write_warnings(struct view *view,
			 void (*write)(struct view *view,
				       struct rg_span message));

/**
 * view_count_missing_candidates() - count the candidates that never answered
 * @view: the view
 *
 * Return: how many neither processed nor declined the request.
 */
size_t view_count_missing_candidates(const struct view *view);

/**
 * view_get_result_template() - describe a call's result
 * @call: an item of "outboundCalls"
 *
 * Return: a static template for @call.
 */
const char *view_get_result_template(const json_t *call);

/**
 * view_get_rule_template() - describe a node rule
 * @rule: an item of "infrastructure"
 *
 * Return: a static template for @rule.
 */
const char *view_get_rule_template(const json_t *rule);

/**
 * view_get_peer_template() - describe a call's server
 * @peer: the call's "peer"
 *
 * Return: a static template for @peer.
 */
const char *view_get_peer_template(const json_t *peer);

/**
 * view_get_tpm_template() - describe a node's TPM
 * @node: a candidate, worker or member
 *
 * Return: a static template for @node.
 */
const char *view_get_tpm_template(const json_t *node);

/**
 * view_get_witness_template() - describe the log and its quorum
 * @trust: the report's "trust"
 *
 * Return: a static template for @trust.
 */
const char *view_get_witness_template(const json_t *trust);

/**
 * view_get_firmware_template() - describe firmware pinning
 * @trust: the report's "trust"
 *
 * Return: a static template for @trust.
 */
const char *view_get_firmware_template(const json_t *trust);

/**
 * view_get_state_template() - describe a candidate's state
 * @candidate: an item of "candidates"
 *
 * Return: a static template for @candidate.
 */
const char *view_get_state_template(const json_t *candidate);

/**
 * render_print_text() - render the whole report for a terminal
 * @view: has the short or the full style
 */
void render_print_text(struct view *view);

/**
 * render_print_page() - render the whole report as an HTML page
 * @view: has the HTML style
 */
void render_print_page(struct view *view);

/**
 * render_print_diagram() - render the page's data flow diagram
 * @view: has the HTML style
 */
void render_print_diagram(struct view *view);

#endif
