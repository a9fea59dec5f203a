#include "reference/operand.h"

#include <string.h>

#include "reference/element.h"
#include "reference/reference.h"

static int64_t *place_axis(struct place *place, char name)
{
    return name == 'b'   ? &place->batch
           : name == 'h' ? &place->head
           : name == 'r' ? &place->row
                         : &place->column;
}

static int64_t place_dot(struct place a, struct place b)
{
    return a.batch * b.batch + a.head * b.head + a.row * b.row + a.column * b.column;
}

struct operand operand_of(const attnd_tensor *tensor, const char *axes)
{
    struct operand operand = {.tensor = tensor, .size = {1, 1, 1, 1}};
    int64_t step = 1;

    if (!tensor)
        return operand;
    axes += strlen(axes) - tensor->rank;
    for (uint32_t axis = tensor->rank; axis-- > 0; step *= tensor->shape[axis]) {
        if (tensor->shape[axis] == 1)
            continue;
        *place_axis(&operand.size, axes[axis]) = tensor->shape[axis];
        *place_axis(&operand.stride, axes[axis]) = tensor->strides[axis];
        *place_axis(&operand.step, axes[axis]) = step;
    }
    return operand;
}

double operand_load(const struct operand *operand, struct place place)
{
    const attnd_tensor *tensor = operand->tensor;
    int64_t offset = place_dot(place, operand->stride) * (int64_t)dtype_size(tensor->dtype);

    return element_load(tensor->dtype, (const char *)tensor->data + offset);
}

void operand_load_row(const struct operand *operand, struct place place, double *row)
{
    for (place.column = 0; place.column < operand->size.column; place.column++)
        row[place.column] = operand_load(operand, place);
}

void operand_add(const struct operand *operand, struct place place, double value)
{
    if (!operand->values)
        return;

    double *sum = &operand->values[place_dot(place, operand->step)];
    *sum = *sum == REFERENCE_UNWRITTEN ? value : *sum + value;
}
