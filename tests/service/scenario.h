/* A scenario is a well-behaved client's work: one op, computed in each of the ways that libattnd offers. It
 * may be cut short by any failure, and then leaves nothing behind but what scenario_open() made. It points
 * into itself. */
#pragma once

#include "client/attnd.h"

enum {
    SCENARIO_QUERIES = 3,
    SCENARIO_KEYS = 70,
    SCENARIO_DIM = 64
};

enum way {
    WAY_PLAIN,
    WAY_SUBMITTED,
    WAY_PREPARED,
    WAY_TRAINED,   /* with a backward pass */
    WAY_ON_DEVICE, /* from here on, a restart of the daemon loses something */
    WAY_CACHED,
    WAY_COUNT,
};

struct scenario {
    attnd_client *client;
    attnd_queue *queue;
    attnd_prepared *prepared;
    attnd_tensor q, k, v, out, k_lengths; /* shared */
    attnd_op op;

    uint64_t seed;
    uint16_t plain_q[SCENARIO_QUERIES * SCENARIO_DIM], plain_kv[2][SCENARIO_KEYS * SCENARIO_DIM];
    uint16_t results[WAY_COUNT][SCENARIO_QUERIES * SCENARIO_DIM];
    float lse[SCENARIO_QUERIES];
    uint16_t dq[SCENARIO_QUERIES * SCENARIO_DIM], dkv[2][SCENARIO_KEYS * SCENARIO_DIM];
    enum way reached; /* the ways before it have results */
};

/* Disconnect its client afterwards, whatever the result. */
attnd_status scenario_open(struct scenario *scenario, const char *socket, uint64_t seed, attnd_error *error);

/* With new inputs each time. */
attnd_status scenario_run(struct scenario *scenario, attnd_error *error);

/* Fails the test unless every result of the last run agrees with the float64 reference. */
void scenario_verify(struct scenario *scenario);

/* All of the above, on a connection of its own, where nothing may fail. */
void scenario_complete(const char *socket);
