/* A sum over the threads of a block, in a fixed order. */
#pragma once

#include "kernels/gpu/target.h"

/* Leaves the sum of every thread's variable `sum` in thread 0's. `threads` is a power of two, and gpu_shared
 * must hold that many of the variable's type. */
#define BLOCK_SUM(sum, threads)                                                   \
    do {                                                                          \
        for (uint32_t half_ = (threads) / 2; half_ > 0; half_ /= 2) {             \
            SHARED __typeof__(sum) *sums_ = (SHARED __typeof__(sum) *)gpu_shared; \
                                                                                  \
            if (thread_index() >= half_ && thread_index() < 2 * half_)            \
                sums_[thread_index()] = (sum);                                    \
            shared_barrier();                                                     \
            if (thread_index() < half_)                                           \
                (sum) += sums_[thread_index() + half_];                           \
        }                                                                         \
    } while (0)
