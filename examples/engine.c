/* An inference engine that shares its prompts through the daemon, and attends on its own HIP stream. Run it
 * twice: the second run computes only the prompt's last, partly full page.
 *
 *     cc -D__HIP_PLATFORM_AMD__ -I/opt/rocm/include engine.c -L/opt/rocm/lib -lamdhip64 \
 *         $(pkg-config --cflags --libs attnd attnd-direct)
 *
 * There is no model here: token n's value is n, and its key and every query are zero, so the last token's
 * result is the mean of them all. */
#include <attnd.h>
#include <attnd_direct.h>
#include <hip/hip_runtime_api.h>
#include <stdio.h>
#include <stdlib.h>

enum {
    TOKENS = 200,
    PAGES = (TOKENS + ATTND_PAGE_TOKENS - 1) / ATTND_PAGE_TOKENS,
    LAYERS = 2,
    DIM = 64
};

static attnd_error error = ATTND_ERROR_INIT;
static attnd_client *client;
static attnd_direct *direct;
static attnd_sequence *sequence;
static attnd_page_layout layout = {.size = sizeof layout};
static hipStream_t stream;

static int64_t table[PAGES][LAYERS]; /* each page's address, divided by its alignment */
static attnd_slab *slabs[PAGES * LAYERS];
static void *slab_addresses[PAGES * LAYERS];
static int slab_count;

static void check(attnd_status status)
{
    if (status != ATTND_OK) {
        fprintf(stderr, "%s\n", error.message);
        exit(1);
    }
}

static void check_hip(hipError_t code)
{
    if (code != hipSuccess) {
        fprintf(stderr, "%s\n", hipGetErrorString(code));
        exit(1);
    }
}

static void *upload(void *host, size_t bytes)
{
    void *device;

    check_hip(hipMalloc(&device, bytes));
    check_hip(hipMemcpyHtoDAsync(device, host, bytes, stream));
    return device;
}

/* NULL if it cannot be mapped. */
static char *map_slab(uint64_t id)
{
    int i = 0;

    while (i < slab_count && slabs[i]->id != id)
        i++;
    if (i == slab_count && attnd_slab_open(sequence, id, &slabs[i], &error) == ATTND_OK)
        attnd_direct_map(direct, slabs[slab_count++], &slab_addresses[i], &error);
    return slab_addresses[i];
}

static bool map_pages(attnd_page places[PAGES][LAYERS])
{
    for (int page = 0; page < PAGES; page++) {
        for (int layer = 0; layer < LAYERS; layer++) {
            const char *slab = map_slab(places[page][layer].slab);

            if (!slab)
                return false;
            table[page][layer] =
                (int64_t)((uintptr_t)(slab + places[page][layer].offset) / ATTND_PAGE_ALIGNMENT);
        }
    }
    return true;
}

/* The other way: the pages are this process's own, and lie as they do in the buffer. */
static void *copy_pages(attnd_buffer *buffer, int64_t cached)
{
    check(attnd_sequence_read(sequence, 0, cached / ATTND_PAGE_TOKENS, buffer, 0, &error));

    char *own = upload(attnd_buffer_data(buffer), attnd_buffer_size(buffer));
    for (uint64_t i = 0; i < (uint64_t)PAGES * LAYERS; i++)
        table[i / LAYERS][i % LAYERS] = (int64_t)((uintptr_t)(own + i * layout.bytes) / ATTND_PAGE_ALIGNMENT);
    return own;
}

/* Appends the tokens that were not cached, attends from them, and returns the last one's result. */
static float run_layer(int layer, int32_t cached)
{
    static float host[TOKENS][DIM];
    const int64_t count = TOKENS - cached;
    const size_t bytes = (size_t)count * sizeof host[0];
    attnd_tensor zeros = attnd_tensor_dense(ATTND_FP32, 4, (int64_t[]){1, count, 1, DIM}), v_new = zeros,
                 out = zeros;
    attnd_tensor k = attnd_tensor_dense(ATTND_BF16, 4, (int64_t[]){1, ATTND_PAGE_TOKENS, 1, DIM}), v = k;
    attnd_tensor lengths = attnd_tensor_dense(ATTND_INT32, 1, (int64_t[]){1});
    attnd_tensor pages = attnd_tensor_dense(ATTND_INT64, 2, (int64_t[]){1, PAGES});

    for (int i = 0; i < count; i++)
        host[i][0] = (float)(cached + i);
    v_new.data = upload(host, bytes);
    check_hip(hipMalloc(&out.data, bytes));
    check_hip(hipMalloc(&zeros.data, bytes));
    check_hip(hipMemsetD8Async(zeros.data, 0, bytes, stream));
    lengths.data = upload(&cached, sizeof cached);
    pages.data = (int64_t *)upload(table, sizeof table) + layer;
    pages.strides[1] = LAYERS;
    k.strides[1] = layout.k_row;
    v.strides[1] = layout.v_row;
    v.offset = layout.v_offset;

    const attnd_op op = {sizeof op,
                         .q = &zeros,
                         .k = &k,
                         .v = &v,
                         .out = &out,
                         .causal = true,
                         .k_new = &zeros,
                         .v_new = &v_new,
                         .k_lengths = &lengths,
                         .block_table = &pages};
    uint64_t workspace_bytes;
    void *workspace = NULL;
    float result;

    check(attnd_direct_plan(direct, &op, &workspace_bytes, &error));
    if (workspace_bytes > 0)
        check_hip(hipMalloc(&workspace, workspace_bytes));
    check(attnd_direct_launch(direct, &op, stream, workspace, workspace_bytes, &error));
    check_hip(hipMemcpyDtoHAsync(&result, (float *)out.data + (count - 1) * DIM, sizeof result, stream));
    check_hip(hipStreamSynchronize(stream));
    return result;
}

int main(void)
{
    /* A real engine hashes its weights, adapters and configuration into the digest. */
    const attnd_model model = {sizeof model, .digest = "the example's weights", .name = "example"};
    const attnd_sequence_shape shape = {sizeof shape, ATTND_BF16, LAYERS, .kv_heads = 1, .head_dim = DIM};
    attnd_page places[PAGES][LAYERS];
    int64_t tokens[TOKENS], cached;
    attnd_buffer *buffer = NULL;
    void *own = NULL;
    int wrong = 0;

    for (int i = 0; i < TOKENS; i++)
        tokens[i] = i;
    check_hip(hipStreamCreateWithPriority(&stream, 0, 0));
    check(attnd_direct_open(NULL, &direct, &error));
    check(attnd_connect(&(attnd_options){sizeof(attnd_options), .device = "hip:0"}, &client, &error));

    /* The last token is always computed, since its result is what is wanted. */
    check(attnd_sequence_match(client, NULL, &shape, &model, tokens, TOKENS - 1, &sequence, &cached, &error));
    attnd_sequence_get_layout(sequence, &layout);
    check(attnd_sequence_reserve(sequence, TOKENS, places[0], &error));
    if (!map_pages(places)) {
        check(attnd_buffer_new(client, layout.bytes * PAGES * LAYERS, &buffer, &error));
        own = copy_pages(buffer, cached);
    }

    for (int layer = 0; layer < LAYERS; layer++) {
        const float mean = run_layer(layer, (int32_t)cached);

        wrong += !(mean > 99.49F && mean < 99.51F);
    }

    if (own) {
        const int64_t first = cached / ATTND_PAGE_TOKENS;

        check_hip(hipMemcpyDtoHAsync(attnd_buffer_data(buffer), own, attnd_buffer_size(buffer), stream));
        check_hip(hipStreamSynchronize(stream));
        check(attnd_sequence_write(sequence, first, PAGES - first, buffer,
                                   layout.bytes * LAYERS * (uint64_t)first, &error));
    }
    check(attnd_sequence_seal(sequence, TOKENS, tokens, TOKENS, &error));
    printf("%d of %d tokens were cached, and the pages were %s\n", (int)cached, TOKENS,
           own ? "copied" : "mapped");

    for (int i = 0; i < slab_count; i++) {
        attnd_direct_unmap(direct, slab_addresses[i]);
        attnd_slab_close(slabs[i]);
    }
    attnd_disconnect(client);
    attnd_direct_close(direct);
    return wrong > 0;
}
