// SPDX-License-Identifier: Apache-2.0
/*
 * The service for an inbound link from another member of the ensemble. front
 * decrypts the link and relays it to dispatch, which authenticates the member
 * and limits the number of links.
 */
#include <sys/socket.h>

#include "members.h"
#include "relay.h"
#include "request.h"

static void start_member_link(struct request *request, const char *name)
{
	int pair[2];

	if (members_is_formed()) {
		request_abort(
			request, REFUSAL_ENSEMBLE,
			"member link refused: the ensemble is already formed");
	} else if (socketpair(AF_UNIX,
			      SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0,
			      pair)) {
		request_abort(
			request, REFUSAL_CONNECTIONS,
			"member link refused: cannot create a socket pair");
	} else {
		members_send_inbound_link(pair[1]);
		relay_open(request->service_data, request, pair[0]);
		request_begin_serving(request, NULL, 0);
	}
}

static void advance_member_link(struct request *request)
{
	struct relay *relay = request->service_data;

	if (relay_transfer(relay))
		relay_end_response(relay, "dispatch");
}

static void stop_member_link(struct request *request)
{
	relay_close(request->service_data);
}

const struct request_ops member_link_ops = {
	.data_size = sizeof(struct relay),
	.max_frame_size = RG_FRAGMENT_MAX + MAX_FRAME_OVERHEAD,
	.start_service = start_member_link,
	.advance_service = advance_member_link,
	.stop_service = stop_member_link,
};
