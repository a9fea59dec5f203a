/* The fixed limits of the protocol. `hello` reports each, and docs/protocol.md lists them. */
#pragma once

#include <stdint.h>

#define PROTOCOL_VERSION 1

#define LIMIT_PACKET_BYTES 65536
#define LIMIT_NESTING 8 /* of msgpack arrays and maps */
#define LIMIT_NAME_BYTES 127
#define LIMIT_DEVICES 16
#define LIMIT_HEAD_DIM 576
#define LIMIT_LENGTH ((1 << 30) - 1) /* of a sequence, and of a batch or a count of heads */
#define LIMIT_POSITION ((int64_t)1 << 60)
#define LIMIT_BLOCK_LENGTH (1 << 16) /* of a block_mask's blocks */
#define LIMIT_SEQUENCES 1024         /* in one op */
#define LIMIT_LAYERS 1024
#define LIMIT_KV_HEADS 4096           /* of a sequence that the daemon keeps */
#define LIMIT_TABLE_ENTRIES (1 << 24) /* of offsets, lengths or a block table */

/* A GPU cannot stop inside a tile. This is well within the deadline for a hang, even if an estimate is low
 * several times over. */
#define LIMIT_GPU_TILE_MS 2000
#define LIMIT_GPU_TILES INT32_MAX /* in one pass of an op */
