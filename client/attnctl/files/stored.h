/* Tensors as a file stores them. They borrow the file's bytes, which may be anything at all: a reader checks
 * every size against the range that it was given. */
#pragma once

#include <jansson.h>

#include "proto/op/attnd_op.h"

struct stored_tensor {
    char name[64];     /* cut short if it is longer, and printable */
    char type[16];     /* for messages: "float64" */
    attnd_dtype dtype; /* 0: one that attnd does not compute in; the rest is then unset */
    bool big_endian, column_major;
    uint32_t rank;
    int64_t shape[ATTND_MAX_RANK];
    const unsigned char *data; /* need not be aligned */
};

struct stored_list {
    json_t *metadata; /* a safetensors file's, or NULL */
    struct stored_tensor *tensors;
    size_t count, capacity;
};

/* Appends a zeroed tensor, or returns NULL. */
struct stored_tensor *stored_list_add(struct stored_list *list, const char *name);
void stored_list_clear(struct stored_list *list);

/* Adds the tensors of a safetensors or .npy file, or says what else the file seems to be. A .npy file's one
 * tensor is given `npy_name`. */
attnd_status stored_list_parse(struct stored_list *list, const void *bytes, size_t size, const char *npy_name,
                               attnd_error *error);

/* Refuses anything but padding after a file's last tensor, which means that the data is not where the header
 * says. */
attnd_status stored_check_tail(const unsigned char *tail, size_t size, attnd_error *error);

/* The bytes that a tensor's shape calls for; false if that overflows. */
bool stored_tensor_bytes(const struct stored_tensor *tensor, uint64_t *bytes);

/* Writes the elements in row-major order and this machine's byte order, as `dtype`. */
void stored_tensor_read(const struct stored_tensor *tensor, attnd_dtype dtype, void *destination);
