#include "reference/quantize.h"

#include <math.h>

#include "reference/element.h"

double quantize_scale(attnd_dtype dtype, const double *row, int64_t count)
{
    double largest = 0;

    for (int64_t i = 0; i < count; i++) {
        if (!isfinite(row[i]))
            return NAN;
        largest = fmax(largest, fabs(row[i]));
    }
    return largest < 0x1p-100 ? 0 : (float)(largest / element_largest_code(dtype));
}

void quantize_row(attnd_dtype dtype, double *row, int64_t count, double scale, bool is_own)
{
    for (int64_t i = 0; i < count; i++) {
        uint8_t code;

        element_store(dtype, &code, is_own && (scale == 0 || isnan(scale)) ? 0 : (float)(row[i] / scale));
        row[i] = element_load(dtype, &code);
    }
}
