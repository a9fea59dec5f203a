/* What the calls on sequences have in common. These take the client's lock themselves. */
#pragma once

#include "client/lib/proxy.h"

attnd_status sequence_read_shape(const attnd_sequence_shape *given, struct sequence_shape *shape,
                                 attnd_error *error);

/* Sends a verb that makes a sequence on that queue, or with NULL on the first. */
attnd_status sequence_create(attnd_client *client, const struct queue *queue, struct outgoing *outgoing,
                             attnd_sequence **sequence, struct results *results, attnd_error *error);

/* Sends a verb that acts on one. `buffer` and `results` may be NULL. */
attnd_status sequence_call(attnd_sequence *sequence, enum verb verb, const struct arguments *arguments,
                           const attnd_buffer *buffer, struct results *results, attnd_error *error);
