#include "client/attnctl/files/stored.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>

#include "base/macros.h"
#include "client/attnctl/files/npy.h"
#include "client/attnctl/files/safetensors.h"
#include "proto/op/error.h"
#include "reference/element.h"

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "numbers are copied as most files have them");

struct stored_tensor *stored_list_add(struct stored_list *list, const char *name)
{
    if (list->count == list->capacity) {
        size_t capacity = MAX(2 * list->capacity, 16);
        struct stored_tensor *tensors = realloc(list->tensors, capacity * sizeof *tensors);

        if (!tensors)
            return NULL;
        list->tensors = tensors;
        list->capacity = capacity;
    }

    struct stored_tensor *tensor = &list->tensors[list->count++];
    *tensor = (struct stored_tensor){0};
    for (size_t i = 0; name[i] && i + 1 < sizeof tensor->name; i++)
        tensor->name[i] = (char)(name[i] >= ' ' && name[i] <= '~' ? name[i] : '?');
    return tensor;
}

void stored_list_clear(struct stored_list *list)
{
    json_decref(list->metadata);
    free(list->tensors);
    *list = (struct stored_list){0};
}

static bool starts_with(const unsigned char *bytes, size_t size, const char *prefix)
{
    return size >= strlen(prefix) && memcmp(bytes, prefix, strlen(prefix)) == 0;
}

static const char *describe_unknown(const unsigned char *bytes, size_t size)
{
    if (size == 0)
        return "is empty; save it again";
    for (size_t at = 0; starts_with(bytes, size, "PK\3\4") && at < MIN(size, 256); at++)
        if (starts_with(bytes + at, size - at, ".npy"))
            return "is a NumPy .npz archive; unzip it and pass its files as NAME=FILE.npy";
    if (starts_with(bytes, size, "PK\3\4") ||
        (size >= 2 && bytes[0] == 0x80 && bytes[1] >= 2 && bytes[1] <= 5))
        return "is a pickle, as torch.save writes, and loading one can run any code; save the tensors with "
               "safetensors.torch.save_file";
    if (starts_with(bytes, size, "version https://git-lfs"))
        return "is a Git LFS pointer; fetch the real file with git lfs pull";
    if (starts_with(bytes, size, "\x1f\x8b"))
        return "is compressed; unpack it with gunzip";
    if (size <= 8)
        return "is cut off before the end of its header; copy or save it again";
    return "is neither a safetensors nor a .npy file; save it with safetensors.torch.save_file or numpy.save";
}

attnd_status stored_list_parse(struct stored_list *list, const void *bytes, size_t size, const char *npy_name,
                               attnd_error *error)
{
    if (starts_with(bytes, size, NPY_MAGIC)) {
        struct stored_tensor *tensor = stored_list_add(list, npy_name);

        return tensor ? npy_parse(bytes, size, tensor, error) : error_no_memory(error);
    }
    if (safetensors_recognise(bytes, size))
        return safetensors_parse(bytes, size, list, error);
    return error_set(error, ATTND_INVALID, "%s", describe_unknown(bytes, size));
}

attnd_status stored_check_tail(const unsigned char *tail, size_t size, attnd_error *error)
{
    for (size_t i = 0; i < size; i++)
        if (tail[i] && !isspace(tail[i]))
            return error_set(error, ATTND_INVALID,
                             "has %zu bytes more than its header describes, as when a file is appended to or "
                             "copied as text; copy or save it again",
                             size);
    return ATTND_OK;
}

bool stored_tensor_bytes(const struct stored_tensor *tensor, uint64_t *bytes)
{
    int64_t product = (int64_t)dtype_size(tensor->dtype);
    bool empty = false;

    /* The other axes of an empty tensor must not overflow either, or its strides would. */
    for (uint32_t axis = 0; axis < tensor->rank; axis++) {
        empty |= tensor->shape[axis] == 0;
        if (__builtin_mul_overflow(product, MAX(tensor->shape[axis], 1), &product))
            return false;
    }
    *bytes = empty ? 0 : (uint64_t)product;
    return true;
}

void stored_tensor_read(const struct stored_tensor *tensor, attnd_dtype dtype, void *destination)
{
    attnd_tensor view = attnd_tensor_dense(tensor->dtype, tensor->rank, tensor->shape);
    size_t size = dtype_size(tensor->dtype);
    int64_t count = element_count(&view), stride = 1;

    if (count > 0 && !tensor->big_endian && !tensor->column_major && dtype == tensor->dtype) {
        memcpy(destination, tensor->data, (size_t)count * size);
        return;
    }
    view.data = (void *)tensor->data;
    for (uint32_t axis = 0; tensor->column_major && axis < view.rank; stride *= view.shape[axis++])
        view.strides[axis] = stride;
    for (int64_t index = 0; index < count; index++) {
        const unsigned char *source = element_address(&view, index);
        char *target = (char *)destination + (size_t)index * dtype_size(dtype);
        unsigned char element[8];

        for (size_t byte = 0; byte < size; byte++)
            element[byte] = source[tensor->big_endian ? size - 1 - byte : byte];
        if (dtype == tensor->dtype)
            memcpy(target, element, size);
        else
            element_store(dtype, target, element_load(tensor->dtype, element));
    }
}
