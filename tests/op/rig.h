/* A rig is one test's connection to the daemon that $ATTND_SOCKET names, and the tensors that it has made.
 * Whatever goes wrong fails the test.
 *
 * Every tensor can be read and written at its `data`, even one on the device: the rig copies it there and
 * back around each op. Each has a buffer of its own, laid out so that a stray access shows:
 *
 *     | hole | 0xFF ... elements, with 0xFF between them ... 0xFF | hole |
 *
 * 0xFF bytes are a NaN in every float type, and must be the same after an op. The holes are guard pages: on
 * the CPU even a read of one makes the system fill it. A device buffer has the middle part alone. */
#pragma once

#include "client/attnd.h"
#include "reference/element.h"
#include "reference/noise.h"

#define RIG_MAX_TENSORS 64

#define SHAPE(...)                                                  \
    sizeof((int64_t[]){__VA_ARGS__}) / sizeof(int64_t), (int64_t[]) \
    {                                                               \
        __VA_ARGS__                                                 \
    }

enum placement {
    ON_HOST,
    ON_DEVICE,
    ON_EITHER,
};

enum use {
    USE_INPUT, /* may be broadcast by a stride of 0 */
    USE_DISTINCT,
};

struct region {
    int fd;
    unsigned char *mapping, *bytes; /* `bytes` is the part between the holes */
    size_t mapped, size;
    unsigned char *before; /* what the bytes should be after the op, apart from its outputs */
    bool guarded;          /* the holes were still empty once the buffer had been made */
    attnd_buffer *host, *device;
};

struct rig {
    attnd_client *client;
    attnd_device device;
    struct noise noise;
    char label[768]; /* opens every failure's message */

    /* How tensors are made from now on. */
    enum placement placement;
    bool scrambled; /* with random strides and alignment, not row-major */

    attnd_tensor tensors[RIG_MAX_TENSORS];
    struct region regions[RIG_MAX_TENSORS];
    unsigned count;
};

void rig_open(struct rig *rig, uint64_t seed);
void rig_close(struct rig *rig);

/* From `low` to `high`, both included. */
int64_t rig_draw(struct rig *rig, int64_t low, int64_t high);
bool rig_chance(struct rig *rig, double probability);

/* A tensor of 0xFF bytes. */
attnd_tensor *rig_tensor(struct rig *rig, enum use use, attnd_dtype dtype, uint32_t rank,
                         const int64_t *shape);

/* Fills a tensor with normal values, an 8-bit one with codes up to the largest, or a bool one with mostly
 * true. Returns it. */
const attnd_tensor *rig_randomise(struct rig *rig, const attnd_tensor *tensor);

/* Runs an op, and checks that it wrote nothing but its outputs and the rows that it appends. */
void rig_run(struct rig *rig, const attnd_op *op);

/* Compares the op's outputs with float64. */
void rig_judge(struct rig *rig, const attnd_op *op);

/* Both. */
void rig_check(struct rig *rig, const attnd_op *op);

/* Fails the test unless `call`, which may use `&error`, gives ATTND_OK. */
#define RIG_OK(rig, call)                                                   \
    do {                                                                    \
        attnd_error error = ATTND_ERROR_INIT;                               \
        if ((call) != ATTND_OK)                                             \
            ck_abort_msg("%s: %s: %s", (rig)->label, #call, error.message); \
    } while (0)
