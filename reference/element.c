#include "reference/element.h"

#include <math.h>
#include <string.h>

union element {
    uint16_t u16;
    uint32_t u32;
    int32_t i32;
    int64_t i64;
    float f32;
};

int element_digits(attnd_dtype dtype)
{
    return dtype == ATTND_FP16 ? 11 : dtype == ATTND_BF16 ? 8 : 24;
}

double element_largest_code(attnd_dtype dtype)
{
    return dtype == ATTND_INT8 ? 127 : dtype == ATTND_FP8_E4M3 ? 448 : 240;
}

double element_round(double value, int digits)
{
    union {
        double value;
        uint64_t bits;
    } x = {value};
    int dropped = 53 - digits;

    if (!isfinite(value))
        return value;
    x.bits += (1ULL << (dropped - 1)) - 1 + (x.bits >> dropped & 1);
    x.bits &= ~0ULL << dropped;
    return x.value;
}

static double half_decode(uint16_t bits)
{
    int exponent = bits >> 10 & 31, fraction = bits & 1023;
    double size;

    if (exponent == 31)
        size = fraction ? NAN : INFINITY;
    else
        size = exponent ? (1024 + fraction) * 0x1p-25 * (1 << exponent) : fraction * 0x1p-24;
    return bits >> 15 ? -size : size;
}

static uint16_t half_encode(double value)
{
    uint32_t sign = signbit(value) ? 0x8000 : 0;
    union element rounded = {.f32 = (float)element_round(fabs(value), 11)};

    if (isnan(value))
        return 0x7E00;
    if (rounded.f32 > 65504)
        return (uint16_t)(sign | 0x7C00);
    if (fabs(value) < 0x1p-14)
        return (uint16_t)(sign | (uint32_t)lrint(fabs(value) * 0x1p24));
    return (uint16_t)(sign | ((rounded.u32 >> 13) - ((127 - 15) << 10)));
}

static uint16_t bfloat_encode(double value)
{
    if (isnan(value))
        return 0x7FC0;
    if (fabs(value) < 0x1p-126)
        return (uint16_t)((signbit(value) ? 0x8000 : 0) | lrint(fabs(value) * 0x1p133));
    return (uint16_t)((union element){.f32 = (float)element_round(value, 8)}.u32 >> 16);
}

/* The step between an e4m3 type's denormals. */
static double e4m3_least(attnd_dtype dtype)
{
    return dtype == ATTND_FP8_E4M3 ? 0x1p-9 : 0x1p-10;
}

static double e4m3_decode(attnd_dtype dtype, uint8_t bits)
{
    int exponent = bits >> 3 & 15, fraction = bits & 7;
    double size = (exponent ? (8 + fraction) << (exponent - 1) : fraction) * e4m3_least(dtype);

    if (dtype == ATTND_FP8_E4M3 ? exponent == 15 && fraction == 7 : bits == 0x80)
        return NAN;
    return bits >> 7 ? -size : size;
}

static uint8_t e4m3_encode(attnd_dtype dtype, double value)
{
    double steps = fmin(fabs(value), element_largest_code(dtype)) / e4m3_least(dtype);
    int code = 0;

    if (isnan(value))
        return dtype == ATTND_FP8_E4M3 ? 0x7F : 0x80;
    for (; steps >= 16; code += 8)
        steps /= 2;
    code += (int)lrint(steps);
    return (uint8_t)(signbit(value) && (code != 0 || dtype == ATTND_FP8_E4M3) ? 0x80 | code : code);
}

double element_load(attnd_dtype dtype, const void *address)
{
    union element x;

    switch (dtype) {
    case ATTND_FP16:
        memcpy(&x, address, 2);
        return half_decode(x.u16);
    case ATTND_BF16:
        memcpy(&x, address, 2);
        return (union element){.u32 = (uint32_t)x.u16 << 16}.f32;
    case ATTND_FP32:
        memcpy(&x, address, 4);
        return x.f32;
    case ATTND_INT32:
        memcpy(&x, address, 4);
        return x.i32;
    case ATTND_INT64:
        memcpy(&x, address, 8);
        return (double)x.i64;
    case ATTND_INT8:
        return *(const int8_t *)address;
    case ATTND_FP8_E4M3:
    case ATTND_FP8_E4M3_FNUZ:
        return e4m3_decode(dtype, *(const uint8_t *)address);
    default:
        return *(const uint8_t *)address != 0;
    }
}

void element_store(attnd_dtype dtype, void *address, double value)
{
    switch (dtype) {
    case ATTND_FP16:
        memcpy(address, &(uint16_t){half_encode(value)}, 2);
        break;
    case ATTND_BF16:
        memcpy(address, &(uint16_t){bfloat_encode(value)}, 2);
        break;
    case ATTND_FP32:
        memcpy(address, &(float){(float)value}, 4);
        break;
    case ATTND_INT32:
        memcpy(address, &(int32_t){(int32_t)value}, 4);
        break;
    case ATTND_INT64:
        memcpy(address, &(int64_t){(int64_t)value}, 8);
        break;
    case ATTND_INT8:
        *(int8_t *)address = (int8_t)(isnan(value) ? 0 : lrint(fmax(fmin(value, 127), -127)));
        break;
    case ATTND_FP8_E4M3:
    case ATTND_FP8_E4M3_FNUZ:
        *(uint8_t *)address = e4m3_encode(dtype, value);
        break;
    default:
        *(uint8_t *)address = value != 0;
    }
}

int64_t element_count(const attnd_tensor *tensor)
{
    uint64_t count = 1;

    for (uint32_t axis = 0; axis < tensor->rank; axis++)
        count *= (uint64_t)tensor->shape[axis];
    return (int64_t)count;
}

/* Some processors take several times as long to divide 64 bits as 32. */
static int64_t quotient(int64_t dividend, int64_t divisor)
{
    if (dividend < divisor)
        return 0;
    return dividend <= UINT32_MAX ? (uint32_t)dividend / (uint32_t)divisor : dividend / divisor;
}

void *element_address(const attnd_tensor *tensor, int64_t index)
{
    int64_t offset = 0;

    for (uint32_t axis = tensor->rank; index > 0 && axis-- > 0;) {
        int64_t size = tensor->shape[axis], outer = quotient(index, size);

        offset += (index - outer * size) * tensor->strides[axis];
        index = outer;
    }
    return (char *)tensor->data + offset * (int64_t)dtype_size(tensor->dtype);
}
