/* A reservation lets a client write a KV cache's next tokens itself, through a mapping or by copies. Sealing
 * ends it, and offers the full pages to the prefix cache. The cache must have a model. Only the worker calls
 * these. */
#pragma once

#include "daemon/kv/cache.h"

/* Gives every layer pages of its own for its tokens up to `length`. `table` is NULL, or gets the attnd_page
 * of each page up to there and each layer. A failure changes nothing. */
attnd_status kv_reservation_extend(struct kv_cache *cache, int64_t length, char *table, attnd_error *error);

/* Makes every layer at least that long. The prompt, whose keys are computed, is no longer than that. */
attnd_status kv_reservation_seal(struct kv_cache *cache, int64_t length, const struct prompt *prompt,
                                 attnd_error *error);
