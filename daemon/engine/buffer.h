/* A buffer is memory that ops can name: a client's shared memory, the device's own, or an import. The main
 * thread makes and frees it; each worker touches only its own hold on it. */
#pragma once

#include "daemon/engine/object.h"
#include "daemon/engine/write_lock.h"
#include "daemon/kv/prefix.h"
#include "proto/op/handle.h"

/* What one device holds of a buffer: the memory itself, or for a host buffer its pinning. */
struct hold {
    struct device *device; /* set with `memory` */
    struct memory *memory;
    struct charge charge;
    bool is_decided; /* pinning was tried */
    struct write_lock write_lock;
};

struct buffer {
    struct object object;
    attnd_buffer wire;
    struct device *home; /* NULL for a host buffer, which every device can use */
    struct charge mapping;
    struct hold holds[]; /* by device */
};

static inline struct buffer *buffer_of(attnd_buffer *wire)
{
    return CONTAINER_OF(wire, struct buffer, wire);
}

/* Maps a memfd that shm_check() has passed. The caller keeps `fd`. */
attnd_status buffer_new_host(struct object_registry *registry, struct account *account, os_handle fd,
                             uint64_t bytes, struct buffer **buffer, attnd_error *error);

/* It has no memory until buffer_allocate() or buffer_import(), according to its kind. */
attnd_status buffer_new_on_device(struct object_registry *registry, struct device *home,
                                  struct account *account, enum buffer_kind kind, uint64_t bytes,
                                  struct buffer **buffer, attnd_error *error);

/* On its worker, whose idle prefixes make room for it. */
attnd_status buffer_allocate(struct buffer *buffer, struct prefix_cache *prefixes, attnd_error *error);

/* On any thread. */
attnd_status buffer_import(struct buffer *buffer, const struct import *import, attnd_error *error);

/* On the device's worker. Pins a host buffer if a tensor of this size makes that worth it and the user may.
 * `pinned` is NULL otherwise, which is no failure: the device then stages. */
attnd_status buffer_pin(struct buffer *buffer, struct device *device, uint64_t tensor_bytes,
                        struct memory **pinned, attnd_error *error);
