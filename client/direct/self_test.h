/* The self-test in direct mode, as a card is opened. The program may have work in flight or be capturing a
 * graph, so it makes no call that waits for another stream or that a capture forbids. */
#pragma once

#include "client/direct/attnd_direct.h"
#include "driver/card.h"

/* Freeing device memory waits for every stream, so `memory` is the caller's to free as it closes the card,
 * even after a failure. ATTND_DEVICE means that the card is lost or hangs. */
attnd_status self_test_on_card(attnd_direct *direct, struct card *card, uint64_t *memory, attnd_error *error);
