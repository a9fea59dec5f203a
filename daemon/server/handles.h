/* The objects that one connection may name, each with one reference. It belongs to the main thread. */
#pragma once

#include "daemon/engine/object.h"
#include "proto/wire/codec.h"

struct handle {
    enum handle_kind kind;
    struct object *object;
    struct publication *publications; /* of a sequence: its names, which end with the handle */
};

/* Zeroed, it is empty. Sorted by id. */
struct handles {
    struct handle *list;
    size_t count, capacity;
};

/* Takes a reference of its own. */
attnd_status handles_add(struct handles *handles, enum handle_kind kind, struct object *object,
                         attnd_error *error);

/* NULL if there is none. */
struct handle *handles_find(const struct handles *handles, uint64_t id);

/* Like handles_find() for one kind, with an error that blames `field`. */
attnd_status handles_get(const struct handles *handles, const char *field, enum handle_kind kind, uint64_t id,
                         struct object **object, attnd_error *error);

/* Passes the reference to the caller. */
struct object *handles_remove(struct handles *handles, struct handle *handle);
