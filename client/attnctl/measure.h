/* The measurements behind `attnctl bench`. Each adds its figures to a JSON object. */
#pragma once

#include <jansson.h>

#include "client/attnctl/workload.h"

struct measure {
    attnd_options connection;
    struct workload_shape shape;
    attnd_op options;
    uint64_t duration_ns;
    unsigned clients;
    bool socket_only; /* round trips use attnd_run, not a prepared op */
    bool ping;        /* also time an empty message beside the op, both over the socket */
};

/* From this process. */
attnd_status measure_alone(const struct measure *measure, json_t *figures, attnd_error *error);

/* From `clients` connections at once; see clients.h. */
attnd_status measure_together(const struct measure *measure, json_t *figures, attnd_error *error);
