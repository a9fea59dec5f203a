/* The vector code's one translation unit, which is compiled once for each instruction set. CPU_KERNELS names
 * the table that this build exports. */
#include "kernels/cpu/kernels.h"
#include "kernels/cpu/simd/backward.h"
#include "kernels/cpu/simd/bias_gradient.h"
#include "kernels/cpu/simd/forward.h"
#include "kernels/cpu/simd/sink_gradient.h"
#include "kernels/cpu/simd/small.h"
#include "kernels/cpu/simd/summary.h"

static unsigned kernels_enter(void)
{
    product_enter();
    return vec_flush_denormals();
}

static void kernels_leave(unsigned entered)
{
    vec_restore_mode(entered);
    product_leave();
}

const struct cpu_kernels CPU_KERNELS = {
    .enter = kernels_enter,
    .leave = kernels_leave,
    .passes[PASS_SUMMARY] = {.begin = summary_begin, .step = summary_step},
    .passes[PASS_APPEND] = {.begin = append_block},
    .passes[PASS_FORWARD] = {forward_begin, forward_step, forward_end},
    .passes[PASS_JOIN_SPLITS] = {.begin = join_splits},
    .passes[PASS_QUERY_GRADIENT] = {query_gradient_begin, query_gradient_step, dq_write},
    .passes[PASS_KEY_GRADIENT] = {key_gradient_begin, key_gradient_step, dkv_write},
    .passes[PASS_HEAD_GRADIENT] = {.begin = head_gradient_begin, .step = head_gradient_step},
    .passes[PASS_BIAS_GRADIENT] = {bias_gradient_begin, bias_gradient_step, bias_gradient_end},
    .passes[PASS_SINK_GRADIENT] = {sink_gradient_begin, sink_gradient_step, sink_gradient_end},
    .passes[PASS_POISON] = {.begin = poison_block},
    .passes[PASS_MERGE] = {.begin = merge_block},
    .passes[PASS_DROPOUT_MASK] = {.begin = dropout_mask_begin, .step = dropout_mask_step},
    .passes[PASS_COPY] = {.begin = copy_block},
};
