#include "driver/tdr.h"

#include "proto/op/error.h"
#include "proto/op/limit.h"

attnd_status tdr_check_plan(const struct gpu_plan *plan, unsigned limit_ms, attnd_error *error)
{
    if (plan->least_ns <= limit_ms * NS_PER_MS)
        return ATTND_OK;
    return error_set(error, ATTND_UNSUPPORTED,
                     "k: one tile of this op would hold the GPU for about %.0f ms, and the limit is %u; "
                     "split it into shorter sequences, and merge the results",
                     (double)plan->least_ns / NS_PER_MS, limit_ms);
}

unsigned tdr_tile_limit_ms(bool is_wddm)
{
    return is_wddm ? TDR_TILE_MS : LIMIT_GPU_TILE_MS;
}
