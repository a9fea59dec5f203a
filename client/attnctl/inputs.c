#include "client/attnctl/inputs.h"

#include <inttypes.h>
#include <string.h>
#include <strings.h>
#include <unistd.h>

#include "base/cleanup.h"
#include "base/macros.h"
#include "client/attnctl/metadata.h"
#include "os/system.h"
#include "proto/op/error.h"
#include "proto/op/tensor.h"
#include "reference/element.h"

#define MAX_NOTED 5

static const char *const role_names[ROLE_COUNT] = {
    [ROLE_Q] = "q",
    [ROLE_K] = "k",
    [ROLE_V] = "v",
    [ROLE_DOUT] = "dout",
    [ROLE_BIAS] = "bias",
    [ROLE_MASK] = "mask",
    [ROLE_BLOCK_MASK] = "block_mask",
    [ROLE_PARTIAL_BLOCKS] = "partial_blocks",
    [ROLE_ALIBI] = "alibi",
    [ROLE_SINKS] = "sinks",
    [ROLE_CU_SEQLENS_Q] = "cu_seqlens_q",
    [ROLE_CU_SEQLENS_K] = "cu_seqlens_k",
    [ROLE_OUT] = "out",
    [ROLE_LSE] = "lse",
    [ROLE_STATS] = "stats",
};

/* What PyTorch and flash-attention call the same tensors. */
static const struct {
    const char *name;
    unsigned roles;
} aliases[] = {
    {"query", 1U << ROLE_Q},
    {"key", 1U << ROLE_K},
    {"value", 1U << ROLE_V},
    {"grad_out", 1U << ROLE_DOUT},
    {"grad_output", 1U << ROLE_DOUT},
    {"attn_bias", 1U << ROLE_BIAS},
    {"alibi_slopes", 1U << ROLE_ALIBI},
    {"cu_seqlens", 1U << ROLE_CU_SEQLENS_Q | 1U << ROLE_CU_SEQLENS_K},
};

const char *role_name(enum role role)
{
    return role_names[role];
}

/* Its dtype is bool, as is that of uint8. */
static bool is_int8(const struct stored_tensor *tensor)
{
    return strcmp(tensor->type, "int8") == 0;
}

/* As a bit for each role. */
static unsigned roles_of(const struct inputs *inputs, const struct stored_tensor *tensor)
{
    unsigned roles = 0, operands = (1U << ROLE_OUT) - 1;

    for (enum role role = 0; role < ROLE_COUNT; role++)
        if (strcasecmp(tensor->name, role_names[role]) == 0)
            roles = 1U << role;
    for (size_t i = 0; i < ARRAY_SIZE(aliases); i++)
        if (strcasecmp(tensor->name, aliases[i].name) == 0)
            roles = aliases[i].roles;
    if (strcasecmp(tensor->name, "attn_mask") == 0)
        roles = 1U << (dtype_is_float(tensor->dtype) ? ROLE_BIAS : ROLE_MASK);
    return roles & (inputs->results ? ~operands : operands);
}

static attnd_status choose_dtype(enum role role, const struct stored_tensor *tensor, attnd_dtype *dtype,
                                 attnd_error *error)
{
    bool is_integer = tensor->dtype == ATTND_INT32 || tensor->dtype == ATTND_INT64;

    switch (role) {
    case ROLE_MASK:
    case ROLE_BLOCK_MASK:
    case ROLE_PARTIAL_BLOCKS:
        *dtype = role == ROLE_BLOCK_MASK && is_integer ? ATTND_INT32 : ATTND_BOOL;
        if (tensor->dtype == ATTND_BOOL || is_integer)
            return ATTND_OK;
        return error_set(error, ATTND_INVALID,
                         "%s is %s, but a mask is bool; if it is added to the scores, name "
                         "it bias",
                         tensor->name, tensor->type);
    case ROLE_CU_SEQLENS_Q:
    case ROLE_CU_SEQLENS_K:
        *dtype = ATTND_INT32;
        if (is_integer)
            return ATTND_OK;
        return error_set(error, ATTND_INVALID, "%s is %s; save it as int32 or int64", tensor->name,
                         tensor->type);
    default:
        *dtype = role == ROLE_ALIBI || role == ROLE_SINKS ? ATTND_FP32 : tensor->dtype;
        if (dtype_is_float(tensor->dtype))
            return ATTND_OK;
        return error_set(error, ATTND_INVALID,
                         "%s is %s, but attnd computes in float16, bfloat16 or float32; "
                         "convert it with .float() in PyTorch or .astype('float32') in NumPy",
                         tensor->name, tensor->type);
    }
}

/* The index of the first entry of an integer tensor that is not from 0 to `most`, or -1. */
static attnd_status find_outlier(const struct stored_tensor *tensor, int64_t most, int64_t *index,
                                 attnd_error *error)
{
    uint64_t bytes = 0;

    stored_tensor_bytes(tensor, &bytes);

    size_t count = bytes / dtype_size(tensor->dtype);
    AUTO_FREE char *entries = malloc(bytes + 1);
    if (!entries)
        return error_no_memory(error);
    stored_tensor_read(tensor, tensor->dtype, entries);
    *index = -1;
    for (size_t i = count; i-- > 0;) {
        const char *entry = entries + i * dtype_size(tensor->dtype);
        double value = is_int8(tensor) ? *(const int8_t *)entry : element_load(tensor->dtype, entry);

        if (value < 0 || value > (double)most)
            *index = (int64_t)i;
    }
    return ATTND_OK;
}

/* For integers that the op takes as another type. */
static attnd_status check_conversion(const struct stored_tensor *tensor, attnd_dtype dtype,
                                     attnd_error *error)
{
    int64_t index = -1;

    if (is_int8(tensor) || tensor->dtype == ATTND_INT32 || tensor->dtype == ATTND_INT64)
        TRY(find_outlier(tensor, dtype == ATTND_BOOL ? INT64_MAX : INT32_MAX, &index, error));
    if (index < 0)
        return ATTND_OK;
    if (dtype == ATTND_BOOL)
        return error_set(error, ATTND_INVALID,
                         "%s: entry %" PRId64
                         " is negative, but in a mask all but 0 means seen; if it is added to "
                         "the scores, save it as floats and name it bias",
                         tensor->name, index);
    return error_set(error, ATTND_INVALID, "%s: entry %" PRId64 " is not from 0 to 2^31 - 1", tensor->name,
                     index);
}

static attnd_status assign(struct inputs *inputs, enum role role, const struct stored_tensor *tensor,
                           attnd_error *error)
{
    struct input *input = &inputs->by_role[role];

    if (input->dtype)
        return error_set(error, ATTND_INVALID, "%s is given twice, as %s and as %s; keep one",
                         role_names[role], input->stored.name, tensor->name);
    TRY(choose_dtype(role, tensor, &input->dtype, error));
    TRY(check_conversion(tensor, input->dtype, error));
    input->stored = *tensor;
    return ATTND_OK;
}

static void note_unused(const struct inputs *inputs, const struct stored_list *list, const char *path)
{
    size_t unused = 0;

    for (size_t i = 0; i < list->count; i++) {
        if (roles_of(inputs, &list->tensors[i]))
            continue;
        if (unused == 0)
            fprintf(stderr, "attnctl: %s: not using %s", path, list->tensors[i].name);
        else if (unused < MAX_NOTED)
            fprintf(stderr, ", %s", list->tensors[i].name);
        unused++;
    }
    if (unused > MAX_NOTED)
        fprintf(stderr, " and %zu more", unused - MAX_NOTED);
    if (unused > 0)
        fputc('\n', stderr);
}

/* A layout counts only in a file with a tensor whose axes it orders. */
static attnd_status read_metadata(const struct inputs *inputs, const struct stored_list *list,
                                  const char *path, struct op_flags *flags, attnd_error *error)
{
    const unsigned ordered = 1U << ROLE_Q | 1U << ROLE_K | 1U << ROLE_V | 1U << ROLE_DOUT | 1U << ROLE_OUT;

    for (size_t i = 0; i < list->count; i++)
        if (roles_of(inputs, &list->tensors[i]) & ordered && list->tensors[i].rank > 2)
            TRY(metadata_apply_layout(list->metadata, path, flags, error));
    return inputs->results ? ATTND_OK : metadata_check_options(list->metadata, path, &flags->op, error);
}

static const char *file_name_of(const char *path)
{
    for (const char *separator; (separator = strpbrk(path, OS_PATH_SEPARATORS));)
        path = separator + 1;
    return path;
}

/* Returns the path. A .npy file that is given without a name is named by its stem. */
static const char *split_argument(const char *argument, char *name, size_t capacity)
{
    size_t length = strcspn(argument, "=" OS_PATH_SEPARATORS);
    bool named = argument[length] == '=' && access(argument, F_OK) != 0;
    const char *start = named ? argument : file_name_of(argument);

    snprintf(name, capacity, "%.*s", (int)(named ? length : strcspn(start, ".")), start);
    return named ? argument + length + 1 : argument;
}

attnd_status inputs_add(struct inputs *inputs, const char *argument, struct op_flags *flags,
                        attnd_error *error)
{
    CLEANUP(stored_list_clear) struct stored_list list = {0};
    char name[sizeof list.tensors->name];
    const char *path = split_argument(argument, name, sizeof name);

    if (inputs->file_count == INPUTS_MAX_FILES)
        return error_set(error, ATTND_INVALID, "more than %d input files", INPUTS_MAX_FILES);

    struct file *file = &inputs->files[inputs->file_count++];
    TRY(file_open(file, path, error));
    if (stored_list_parse(&list, file->bytes, file->size, name, error) != ATTND_OK)
        return error_set(error, error->status, "%s %s", path, error->message);
    if (path != argument) {
        if (list.count != 1)
            return error_set(error, ATTND_INVALID, "%s holds %zu tensors; pass it without %s=", path,
                             list.count, name);
        memcpy(list.tensors->name, name, sizeof name);
        if (!roles_of(inputs, list.tensors))
            return error_set(error, ATTND_INVALID, "no input is called %s; see attnctl submit --help", name);
    }
    for (size_t i = 0; i < list.count; i++) {
        unsigned roles = roles_of(inputs, &list.tensors[i]);

        for (enum role role = 0; role < ROLE_COUNT; role++)
            if (roles >> role & 1 && assign(inputs, role, &list.tensors[i], error) != ATTND_OK)
                return error_set(error, error->status, "%s: %s", path, error->message);
    }
    if (!inputs->ignore_metadata)
        TRY(read_metadata(inputs, &list, path, flags, error));
    note_unused(inputs, &list, path);
    return ATTND_OK;
}

void inputs_clear(struct inputs *inputs)
{
    while (inputs->file_count > 0)
        file_close(&inputs->files[--inputs->file_count]);
}
