#include "reference/noise.h"

#include <math.h>

#include "base/macros.h"
#include "reference/element.h"

#define FRESH_VALUES 65536

double noise_uniform(struct noise *noise)
{
    return (double)(noise_bits(noise) >> 11) * 0x1p-53;
}

double noise_normal(struct noise *noise)
{
    double radius = sqrt(-2 * log(1 - noise_uniform(noise)));

    return radius * cos(2 * M_PI * noise_uniform(noise));
}

/* The first values are drawn afresh, and each later one is picked at random from among them. */
void noise_fill(struct noise *noise, attnd_dtype dtype, void *data, size_t count)
{
    size_t size = dtype_size(dtype);
    uint16_t *narrow = data;
    uint32_t *wide = data;
    uint64_t bits = 0;

    for (size_t i = 0; i < MIN(count, FRESH_VALUES); i++)
        element_store(dtype, (char *)data + i * size, noise_normal(noise));
    for (size_t i = FRESH_VALUES; i < count; i++) {
        bits = i % 4 ? bits >> 16 : noise_bits(noise);
        if (size == sizeof *narrow)
            narrow[i] = narrow[bits % FRESH_VALUES];
        else
            wide[i] = wide[bits % FRESH_VALUES];
    }
}
