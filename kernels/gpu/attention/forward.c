/* The forward pass for many queries. Each wave holds its own and sees every key of the block's split. */
#include "kernels/gpu/attention/attend.h"
#include "kernels/gpu/attention/result.h"

struct memory {
    struct header header;
    struct attend_memory attend;
};

_Static_assert(sizeof(struct memory) <= SHARED_BYTES, "shapes.h must allow the kernel's shared memory");

KERNEL void attention(struct attention_arguments arguments)
{
    SHARED struct memory *memory = (SHARED struct memory *)gpu_shared;
    struct block block = block_open(&memory->header, &arguments, KERNEL_ARGUMENTS(attention));

    block_tile_open(&block);
    if (block_tile_is_empty(block.block_tile))
        return;

    struct softmax softmax = softmax_start(block.job);
    struct acc acc = {0};
    attend_keys(&block, &memory->attend, &softmax, &acc);

    bool reports = lane_column() == 0 && wave_first_dim(&block) == 0;
    FOR_EACH (t, ROW_TILES) {
        float factors[LANE_ROWS];

        FOR_EACH (r, LANE_ROWS)
            factors[r] = softmax_finish(&block, result_row(&block, t, r), softmax.running_max[t][r],
                                        softmax_total(&softmax, t, r), reports);
        acc_scale(&acc, t, factors);
    }
    acc_store(&block, &acc, &block.job->out, (int32_t)block.job->dim_v);
}
