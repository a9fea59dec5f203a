/* A stream is plan.h's gpu_stream over one of the driver's, for the length of one slice or one direct call.
 * The first failure sticks. It belongs to one thread, which must have entered the card. */
#pragma once

#include "driver/card.h"

struct stream {
    struct gpu_stream base; /* `upload` fails, unless the owner supplies its own */
    struct card *card;
    void *handle;
    attnd_status status;
    attnd_error *error; /* explains `status`; may be NULL */
};

void stream_init(struct stream *stream, struct card *card, void *handle, attnd_error *error);

/* Moves to a stream that the caller keeps in `handle`, and creates that if it is NULL. A stream is not made
 * before it is needed because HIP gives it a hardware queue, which keeps an idle RDNA3 card at full load. */
void stream_use_own(struct stream *stream, void **handle, int priority);

/* Notes the result of a driver call that was made for the stream. */
void stream_check(struct stream *stream, int code, const char *action);

void stream_launch(struct stream *stream, const struct gpu_launch *launch);
void stream_zero(struct stream *stream, uint64_t address, uint64_t bytes);

/* `host` is pinned memory. */
void stream_copy_in(struct stream *stream, uint64_t address, const void *host, uint64_t bytes);
void stream_copy_out(struct stream *stream, void *host, uint64_t address, uint64_t bytes);

void stream_record(struct stream *stream, void *event);

/* An `upload` that fails the stream. */
uint64_t stream_refuse_upload(struct gpu_stream *base, const void *data, size_t bytes);
