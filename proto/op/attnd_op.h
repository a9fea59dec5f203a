/* The attention op as data: errors, tensors and options. Programs include attnd.h, which includes this.
 *
 * Every struct starts with its own size, which lets a program and the library be of different ages.
 * Zero a struct, set `size`, then set what you need: zero is every field's default. */
#ifndef ATTND_OP_H
#define ATTND_OP_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* Marks the functions that the libraries export. */
#if defined(__GNUC__) && !defined(_WIN32)
#define ATTND_API __attribute__((visibility("default")))
#else
#define ATTND_API
#endif

#ifdef __cplusplus
extern "C" {
#endif

/* The numbers are stable, and the same on the wire. Later releases may add more. */
typedef enum attnd_status {
    ATTND_OK = 0,
    ATTND_INVALID = 1,      /* an argument is wrong */
    ATTND_UNSUPPORTED = 2,  /* the request is well formed, but this daemon or device cannot serve it */
    ATTND_PROTOCOL = 3,     /* a message is malformed */
    ATTND_NOT_FOUND = 4,    /* no such handle, name or device */
    ATTND_EXISTS = 5,       /* the name is taken */
    ATTND_DENIED = 6,       /* this user may not do that */
    ATTND_QUOTA = 7,        /* over a limit that the administrator can raise */
    ATTND_NO_MEMORY = 8,    /* the host or the device has run out */
    ATTND_CANCELLED = 9,    /* cancelled by the client */
    ATTND_DEADLINE = 10,    /* the op's deadline passed */
    ATTND_DEPENDENCY = 11,  /* an append that was ahead of this op on its sequence failed */
    ATTND_DEVICE = 12,      /* the device failed; the daemon restarts, so try again */
    ATTND_NO_DAEMON = 13,   /* nothing listens on the socket */
    ATTND_INTERRUPTED = 14, /* the daemon went away during the call; try again */
    ATTND_LOST = 15,        /* the device buffer or sequence ended with an earlier daemon */
    ATTND_PENDING = 16,     /* a wait timed out; the request goes on */
    ATTND_SYSTEM = 17,      /* a system call failed */
} attnd_status;

/* Filled by a call that fails. The message names the field at fault and, if there is one, the remedy. This
 * struct alone will never grow, so it serves whatever its `size` says. */
typedef struct attnd_error {
    uint32_t size;
    attnd_status status;
    char message[504];
} attnd_error;

#define ATTND_ERROR_INIT {sizeof(attnd_error), ATTND_OK, ""}

typedef enum attnd_dtype {
    ATTND_FP16 = 1,
    ATTND_BF16 = 2,
    ATTND_FP32 = 3,
    ATTND_BOOL = 4, /* one byte; any value but 0 is true */
    ATTND_INT32 = 5,
    ATTND_INT64 = 6,
    /* The codes of an 8-bit KV cache. */
    ATTND_INT8 = 7,
    ATTND_FP8_E4M3 = 8,      /* PyTorch's float8_e4m3fn */
    ATTND_FP8_E4M3_FNUZ = 9, /* PyTorch's float8_e4m3fnuz, which vLLM keeps on gfx942 */
} attnd_dtype;

typedef struct attnd_device {
    uint32_t size;
    bool shares_host_memory; /* computes in a host buffer, with no copy */
    uint64_t memory_bytes;
    char name[32];        /* "cpu", "hip:0", "cuda:0" */
    char model[128];      /* "AMD Instinct MI210" */
    char arch[32];        /* "gfx90a", "sm_90", "avx512" */
    char pci_address[32]; /* "0000:03:00.0"; empty for the CPU */
} attnd_device;

typedef struct attnd_buffer attnd_buffer;     /* memory that the daemon can reach */
typedef struct attnd_queue attnd_queue;       /* ops that take effect in order, on one device */
typedef struct attnd_sequence attnd_sequence; /* a KV cache that the daemon keeps on its device */

/* A sequence's memory comes in pages, each of this many tokens of one layer, and aligned to this many bytes.
 */
#define ATTND_PAGE_TOKENS 64
#define ATTND_PAGE_ALIGNMENT 256

#define ATTND_DIGEST_BYTES 32

/* A page is K [kv_heads][64][k_row], and at `v_offset` V [kv_heads][64][v_row]. With 8 bits, each also has
 * fp32 scales [kv_heads][64]. */
typedef struct attnd_page_layout {
    uint32_t size;
    uint64_t bytes;
    int64_t k_row, v_row; /* in elements; the rest is in bytes */
    uint64_t v_offset;
    uint64_t k_scale_offset, v_scale_offset; /* 0 if there are no scales */
} attnd_page_layout;

/* Where a page lies. This struct will never grow. */
typedef struct attnd_page {
    uint64_t slab; /* its id; 0: there is no page, since it lay behind the window */
    uint64_t offset;
} attnd_page;

/* One allocation of the daemon's, which holds pages. libattnd makes and owns the struct. */
typedef struct attnd_slab {
    uint32_t size;
    int fd;      /* as HIP or CUDA exported it, or on the CPU a memfd */
    uint64_t id; /* below 2^63, and no other slab's or daemon's. The slab's last 8 bytes hold it */
    uint64_t bytes;
    void *data; /* on the CPU, its mapping in this process; else NULL */
} attnd_slab;

#define ATTND_MAX_RANK 8

/* A strided view of memory. Element (0, ..., 0) lies `offset` bytes into `buffer`. A tensor with no buffer
 * is plain memory at `data`, and has no offset. */
typedef struct attnd_tensor {
    uint32_t size;
    attnd_dtype dtype;
    uint32_t rank;
    int64_t shape[ATTND_MAX_RANK];
    int64_t strides[ATTND_MAX_RANK]; /* in elements; may be negative, and for an input zero */
    attnd_buffer *buffer;
    uint64_t offset;
    void *data;
} attnd_tensor;

/* A row-major tensor with no memory yet. */
static inline attnd_tensor attnd_tensor_dense(attnd_dtype dtype, uint32_t rank, const int64_t *shape)
{
    attnd_tensor tensor = {sizeof(attnd_tensor), dtype, rank, {0}, {0}, NULL, 0, NULL};
    uint64_t stride = 1;

    for (uint32_t axis = rank < ATTND_MAX_RANK ? rank : ATTND_MAX_RANK; axis-- > 0;) {
        tensor.shape[axis] = shape[axis];
        tensor.strides[axis] = (int64_t)stride;
        stride *= (uint64_t)shape[axis];
    }
    return tensor;
}

typedef enum attnd_kind {
    ATTND_FORWARD = 0,      /* q, k, v -> out, lse, stats */
    ATTND_BACKWARD = 1,     /* q, k, v, out, lse or stats, dout -> dq, dk, dv, dbias, dsinks */
    ATTND_MERGE = 2,        /* two results over disjoint keys, a and b -> out, lse, stats */
    ATTND_DROPOUT_MASK = 3, /* the dropout options -> keep */
    ATTND_APPEND = 4,       /* k_new, v_new -> a KV cache, without attending */
    ATTND_COPY = 5,         /* src -> dst, of one dtype and shape: fills and reads device buffers */
} attnd_kind;

/* The order of the axes of q, k, v, out and their gradients. Packed tensors are [total, H, D] in both. */
typedef enum attnd_layout {
    ATTND_BSHD = 0,
    ATTND_BHSD = 1,
} attnd_layout;

/* Where the queries stand among the keys when there are not as many of each. */
typedef enum attnd_align {
    ATTND_BOTTOM_RIGHT = 0, /* the last query is at the last key, as in flash-attention */
    ATTND_TOP_LEFT = 1,     /* the first query is at the first key, as in PyTorch */
} attnd_align;

/* One request. docs/operation.md defines each field. B is the batch, H and Hk the query and KV heads, Sq and
 * Sk the lengths, D and Dv the head dims. A field that the op's kind does not take is refused.
 *
 * A number with a has_ flag is given if it is not zero or if its flag is set. */
typedef struct attnd_op {
    uint32_t size;
    attnd_kind kind;
    attnd_queue *queue;   /* NULL: the connection's first */
    uint64_t deadline_us; /* fail if not finished this long after it reaches the daemon */

    const attnd_tensor *q;     /* [B, Sq, H, D] */
    const attnd_tensor *k;     /* [B, Sk, Hk, D] */
    const attnd_tensor *v;     /* [B, Sk, Hk, Dv] */
    const attnd_tensor *out;   /* [B, Sq, H, Dv], of q's dtype or fp32 */
    const attnd_tensor *lse;   /* fp32 [B, H, Sq]; packed: [H, total] */
    const attnd_tensor *stats; /* as lse with a last axis of 2: each row's maximum, and its sum */

    const attnd_tensor *bias;  /* q's dtype or fp32, broadcast to [B, H, Sq, Sk] */
    const attnd_tensor *mask;  /* bool, broadcast likewise; true is seen */
    const attnd_tensor *alibi; /* fp32 slopes, [H] or [B, H] */
    const attnd_tensor *sinks; /* fp32 logits, [H] */

    /* Packed sequences: int32 [B + 1] offsets into the first axis of q (with out), or of k and v. */
    const attnd_tensor *cu_seqlens_q;
    const attnd_tensor *cu_seqlens_k;
    int64_t max_seqlen_q; /* optional bounds, which save work if the lengths are in device memory */
    int64_t max_seqlen_k;

    attnd_layout layout;
    attnd_align align;
    int64_t q_start; /* positions of the first query and the first key, in place of `align` */
    int64_t k_start;
    int64_t window_left; /* how far behind and ahead of itself a query sees; negative: no limit */
    int64_t window_right;
    float scale;   /* default 1 / sqrt(D) */
    float softcap; /* 0: none */
    bool has_q_start, has_k_start, has_window_left, has_window_right, has_scale;
    bool causal;
    bool deterministic; /* backward gives the same bits on every run */
    bool profile;       /* time the op on the device, from a cold cache */

    double dropout; /* the probability of dropping, in [0, 1) */
    uint64_t seed;
    uint64_t seed_offset;
    const attnd_tensor *rng_state; /* int64 [2], added to seed and seed_offset when the op runs */
    const attnd_tensor *keep;      /* bool [B, H, Sq, Sk] */

    const attnd_tensor *dout;
    const attnd_tensor *dq;
    const attnd_tensor *dk;
    const attnd_tensor *dv;
    const attnd_tensor *dbias;  /* optional; bias's shape, of bias's dtype or fp32 */
    const attnd_tensor *dsinks; /* optional; fp32 [H] */

    /* The two parts of a merge, each with lse or stats. The result may overwrite either. */
    const attnd_tensor *a_out, *a_lse, *a_stats;
    const attnd_tensor *b_out, *b_lse, *b_stats;

    /* A KV cache: either B of the daemon's sequences in place of k and v, or the caller's own k and v. */
    attnd_sequence *const *sequences;
    uint32_t sequence_count;
    uint32_t layer;
    const attnd_tensor *k_new; /* [B, Sn, Hk, D], or packed like q; appended before attending */
    const attnd_tensor *v_new;
    const attnd_tensor *k_lengths;   /* int32 [B]: the rows of k and v in use before the append */
    const attnd_tensor *k_first;     /* int32 [B]: how many of those are left padding */
    const attnd_tensor *block_table; /* int32 [B, n]; k and v are then [pages, page size, Hk, D] */

    const attnd_tensor *src;
    const attnd_tensor *dst;

    /* Block sparsity. An entry of 0 hides its block, 1 shows it, and n from 2 on shows what
     * partial_blocks[n - 2] shows. */
    const attnd_tensor *block_mask;     /* bool or int32, broadcast to [B, H, Sq / block_q, Sk / block_k] */
    const attnd_tensor *partial_blocks; /* optional; bool [N, block_q, block_k] */
    uint32_t block_q, block_k;          /* multiples of 64; default 128 */

    /* fp32 factors for the codes of an 8-bit k and v. Either both are fixed: [], [1] or [Hk]. Or both have
     * k's shape without its last axis, and an append writes those of its rows. */
    const attnd_tensor *k_scale;
    const attnd_tensor *v_scale; /* left out if v is the first columns of k */

    /* Saves the launch that checks tables in device memory. A wrong one then gives any numbers, and not NaN.
     */
    bool trust_tables;
} attnd_op;

#ifdef __cplusplus
}
#endif

#endif
