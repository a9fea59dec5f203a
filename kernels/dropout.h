/* The dropout mask: a function of the seed, the sequence, the head and the two positions, and of nothing
 * else, so that every device and tiling draws the same one. docs/operation.md fixes it. */
#pragma once

#include "kernels/job.h"

/* Eight keys whose positions differ only in their last three bits share one Philox block. */
#define DROPOUT_GROUP_BITS 3
#define DROPOUT_GROUP (1 << DROPOUT_GROUP_BITS)

struct philox_key {
    uint32_t low, high;
};

struct philox_block {
    uint32_t word[4];
};

#define PHILOX_ROUNDS 10

/* Also advances the key. */
KERNEL_INLINE struct philox_block philox_round(struct philox_block x, struct philox_key *key)
{
    uint64_t first = (uint64_t)0xD2511F53U * x.word[0], second = (uint64_t)0xCD9E8D57U * x.word[2];

    x = (struct philox_block){{(uint32_t)(second >> 32) ^ x.word[1] ^ key->low, (uint32_t)second,
                               (uint32_t)(first >> 32) ^ x.word[3] ^ key->high, (uint32_t)first}};
    key->low += 0x9E3779B9U;
    key->high += 0xBB67AE85U;
    return x;
}

/* Philox4x32-10 (Salmon, Moraes, Dror and Shaw, 2011). */
KERNEL_INLINE struct philox_block philox(struct philox_key key, uint64_t counter_low, uint64_t counter_high)
{
    struct philox_block x = {{(uint32_t)counter_low, (uint32_t)(counter_low >> 32), (uint32_t)counter_high,
                              (uint32_t)(counter_high >> 32)}};

    for (int round = 0; round < PHILOX_ROUNDS; round++)
        x = philox_round(x, &key);
    return x;
}

/* The key of one query head of one sequence. */
KERNEL_INLINE struct philox_key dropout_key(const struct job *job, int32_t sequence, int32_t head)
{
    uint64_t seed = job->seed, offset = job->seed_offset;

    if (view_is_present(&job->rng_state)) {
        seed += *VIEW_AT(const uint64_t, &job->rng_state, 0, 0, 0, 0);
        offset += *VIEW_AT(const uint64_t, &job->rng_state, 0, 0, 0, 1);
    }
    struct philox_block x = philox((struct philox_key){(uint32_t)seed, (uint32_t)(seed >> 32)}, offset,
                                   (uint64_t)head << 32 | (uint32_t)sequence);
    return (struct philox_key){x.word[0], x.word[1]};
}

/* Bit n is set if the key at position DROPOUT_GROUP * group + n is kept. */
KERNEL_INLINE uint32_t dropout_keep_group(struct philox_key key, uint32_t threshold, int64_t query_position,
                                          int64_t group)
{
    struct philox_block x = philox(key, (uint64_t)group, (uint64_t)query_position);
    uint32_t kept = 0;

    for (int n = 0; n < DROPOUT_GROUP; n++)
        kept |= (uint32_t)((x.word[n / 2] >> (n % 2 * 16) & 0xFFFF) >= threshold) << n;
    return kept;
}
