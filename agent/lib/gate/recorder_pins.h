/* SPDX-License-Identifier: Apache-2.0 */
/* Access to the pinned BPF objects, inside this library. */
#ifndef RELGATE_GATE_RECORDER_PINS_H
#define RELGATE_GATE_RECORDER_PINS_H

#include "recorder.h"

#define RECORDER_NAME_SIZE 16

struct recorder_link {
	char name[RECORDER_NAME_SIZE];
	uint32_t program_id;
	int fd; /* the link, or the program until the seal attaches it */
};

struct recorder_links {
	struct recorder_link entries[RELGATE_MAX_LINKS];
	size_t count;
};

/**
 * recorder_links_open() - open the pin of every program of this build
 * @links: output; call recorder_links_close() after a failure too
 *
 * Return: 0, -ESTALE if another build is pinned, -ENOLINK if a program was
 * detached, or the errno of a missing pin.
 */
int recorder_links_open(struct recorder_links *links);

/**
 * recorder_links_attach() - attach the programs that wait for the seal
 * @links: the open links
 *
 * Closing @links detaches them again, unless they were pinned.
 *
 * Return: 0 or a negative errno.
 */
int recorder_links_attach(struct recorder_links *links);

/**
 * recorder_links_pin() - pin the links of recorder_links_attach()
 * @links: the open links
 *
 * Return: 0 or a negative errno.
 */
int recorder_links_pin(const struct recorder_links *links);

/**
 * recorder_links_close() - close all descriptors
 * @links: the links, which are left empty
 */
void recorder_links_close(struct recorder_links *links);

/**
 * recorder_pin_open() - open a pinned map, link or program
 * @name: its name in RG_RECORDER_PINS
 *
 * Return: a descriptor that the caller closes, or a negative errno.
 */
int recorder_pin_open(const char *name);

#endif
