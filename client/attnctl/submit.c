#include <stdio.h>
#include <string.h>

#include "base/cleanup.h"
#include "client/attnctl/progress.h"
#include "client/attnctl/submit_plan.h"
#include "client/attnctl/text.h"
#include "client/attnctl/timeout.h"
#include "os/clock.h"
#include "proto/op/error.h"
#include "reference/noise.h"
#include "reference/verdict.h"

struct submit {
    attnd_options connection;
    struct plan_options options;
    char **paths;
    int path_count;
    const char *output_path;
    struct output output;
    bool check, merge, dry_run, ignore_metadata;
    struct inputs inputs[2];
};

static const char doc[] =
    "Runs attention on tensors from files. With no input it is a smoke test, on random tensors that it "
    "checks.\v"
    "Inputs:\n"
    "  q k v          [B,S,H,D], or [S,H,D] or [S,D]; fp16, bf16 or fp32\n"
    "  mask, bias     bool (true is seen) and float, broadcast to [B,H,Sq,Sk]\n"
    "  block_mask     [B,H,Sq/128,Sk/128]: 0 hides, 1 shows, n is partial_blocks[n-2]\n"
    "  alibi, sinks   [H] or [B,H] slopes, and [H] logits\n"
    "  cu_seqlens_q, cu_seqlens_k   B+1 offsets; q, k, v are then [total,H,D]\n"
    "  dout           runs the backward pass too\n"
    "Outputs: out and lse; with dout, dq dk dv dbias dsinks.\n\n"
    "Examples:\n"
    "  attnctl submit\n"
    "  attnctl submit in.safetensors -o out.safetensors --causal --check\n"
    "  attnctl submit q=q.npy k=k.npy v=v.npy --layout=bhsd --window=1024,0\n"
    "  attnctl submit --merge a.safetensors b.safetensors -o whole.safetensors";

static void parse_flags(int argc, char **argv, struct submit *submit)
{
    struct plan_options *options = &submit->options;
    const struct flag flags[] = {
        {"output", "OUT.safetensors", "Save the results; - is standard output", FLAG_STRING,
         &submit->output_path, .letter = 'o'},
        {"check", NULL, "Compare the results with float64, and fail if they are wrong", FLAG_BOOL,
         .to = &submit->check},
        {"dry-run", NULL, "Only say whether the op would run on the device, or why not", FLAG_BOOL,
         .to = &submit->dry_run},
        {"merge", NULL, "Combine two saved results over disjoint keys", FLAG_BOOL, .to = &submit->merge},
        {"save-stats", NULL, "Also save each row's maximum and sum, as stats", FLAG_BOOL,
         .to = &options->save_stats},
        {"save-dropout-mask", NULL, "Also save which scores were kept, as keep", FLAG_BOOL,
         .to = &options->save_dropout_mask},
        {"fp32-out", NULL, "Make out fp32 whatever q is", FLAG_BOOL, .to = &options->fp32_out},
        {"ignore-metadata", NULL, "Disregard the layout and options in the files' metadata", FLAG_BOOL,
         .to = &submit->ignore_metadata},
        {0},
    };
    const char *forms = "[IN.safetensors | NAME=FILE.npy]...\n--merge A.safetensors B.safetensors";
    const int first =
        flags_parse(&(struct syntax){doc, &submit->connection, flags, &options->flags, forms}, argc, argv);
    const char *extension = submit->output_path ? strrchr(submit->output_path, '.') : NULL;

    submit->paths = argv + first;
    submit->path_count = argc - first;
    if (extension && (strcmp(extension, ".npy") == 0 || strcmp(extension, ".npz") == 0))
        flags_refuse("the results are saved as safetensors; name the file so");
    if (submit->merge && submit->path_count != 2)
        flags_refuse("--merge takes two files");
    if (submit->merge && options->save_dropout_mask)
        flags_refuse("a merge has no dropout mask to save");
    if (submit->dry_run && (submit->check || submit->output_path))
        flags_refuse("--dry-run computes nothing to check or to save");
}

/* Grouped heads, and lengths that no tile divides. */
static attnd_status make_smoke_inputs(struct inputs *inputs, attnd_layout layout, attnd_error *error)
{
    struct noise noise = {1};

    for (enum role role = ROLE_Q; role <= ROLE_V; role++) {
        int64_t batch = 2, heads = role == ROLE_Q ? 4 : 2, rows = role == ROLE_Q ? 77 : 141, dim = 64;
        size_t count = (size_t)(batch * heads * rows * dim);
        void *data = calloc(count, attnd_dtype_size(ATTND_FP16));

        if (!data)
            return error_no_memory(error);
        inputs->files[inputs->file_count++].bytes = data;
        noise_fill(&noise, ATTND_FP16, data, count);
        inputs->by_role[role] = (struct input){
            .dtype = ATTND_FP16,
            .stored = {.dtype = ATTND_FP16,
                       .rank = 4,
                       .data = data,
                       .shape = {batch, layout == ATTND_BHSD ? heads : rows,
                                 layout == ATTND_BHSD ? rows : heads, dim}},
        };
    }
    return ATTND_OK;
}

static attnd_status make_plan(struct submit *submit, struct submit_plan *plan, attnd_error *error)
{
    for (int i = 0; i < submit->path_count; i++) {
        struct inputs *inputs = &submit->inputs[submit->merge ? i : 0];

        inputs->results = submit->merge;
        inputs->ignore_metadata = submit->ignore_metadata;
        TRY(inputs_add(inputs, submit->paths[i], &submit->options.flags, error));
    }
    if (submit->merge)
        return plan_merge(plan, &submit->options, submit->inputs, error);
    if (submit->path_count == 0) {
        submit->check = true;
        TRY(make_smoke_inputs(submit->inputs, submit->options.flags.op.layout, error));
    }
    return plan_attention(plan, &submit->options, submit->inputs, error);
}

static const char *kind_name(attnd_kind kind)
{
    static const char *const names[] = {
        [ATTND_FORWARD] = "forward",
        [ATTND_BACKWARD] = "backward",
        [ATTND_MERGE] = "merge",
        [ATTND_DROPOUT_MASK] = "dropout mask",
    };

    return names[kind];
}

/* The report must not mix with the results. */
static FILE *report_stream(const struct submit *submit)
{
    return submit->output_path && output_is_stdout(&submit->output) ? stderr : stdout;
}

static attnd_status run_op(attnd_client *client, const attnd_op *op, const attnd_device *device, FILE *report,
                           attnd_error *error)
{
    attnd_result result = {.size = sizeof result};
    uint64_t start = clock_ns();

    timeout_set_activity(kind_name(op->kind));

    attnd_status status = attnd_run(client, op, &result, error);
    timeout_set_activity(NULL);
    progress_clear();
    TRY(status);
    fprintf(report, "%s on %s (%s): %s, round trip %s\n", kind_name(op->kind), device->name, device->model,
            text_duration((double)result.device_ns).string,
            text_duration((double)(clock_ns() - start)).string);
    return ATTND_OK;
}

static void show_check_progress(void *context, double fraction)
{
    (void)context;
    progress_show("checking against float64", fraction);
}

static attnd_status check_op(const attnd_op *op, FILE *report, attnd_error *error)
{
    struct verdict verdict;
    attnd_status status = ATTND_OK;

    TRY(verdict_reach(op, show_check_progress, NULL, &verdict, error));
    progress_clear();
    for (const struct finding *finding = verdict.findings; finding < verdict.findings + verdict.count;
         finding++) {
        bool right = finding->error <= finding->bound;

        fprintf(report, "  %s: %s\n", right ? "ok" : "WRONG", finding->text);
        if (!right && status == ATTND_OK)
            status = error_set(error, ATTND_DEVICE, "the check against float64 failed: %s", finding->text);
    }
    return status;
}

static attnd_status execute(const struct submit *submit, struct submit_plan *plan, attnd_error *error)
{
    CLEANUP(cleanup_client) attnd_client *client = NULL;
    attnd_device device = {.size = sizeof device};

    TRY(attnd_connect(&submit->connection, &client, error));
    TRY(attnd_queue_device(client, NULL, &device, error));
    for (unsigned i = 0; i < plan->op_count; i++)
        TRY(attnd_check(client, &plan->ops[i], error));
    if (submit->dry_run) {
        printf("would run on %s (%s)\n", device.name, device.model);
        return ATTND_OK;
    }
    TRY(plan_load(plan, client, error));
    for (unsigned i = 0; i < plan->op_count; i++) {
        TRY(run_op(client, &plan->ops[i], &device, report_stream(submit), error));
        if (submit->check)
            TRY(check_op(&plan->ops[i], report_stream(submit), error));
    }
    return submit->output_path ? plan_save(plan, &submit->output, error) : ATTND_OK;
}

static void submit_clear(struct submit *submit)
{
    inputs_clear(&submit->inputs[0]);
    inputs_clear(&submit->inputs[1]);
    output_close(&submit->output);
}

static attnd_status submit_run(int argc, char **argv, attnd_error *error)
{
    CLEANUP(submit_clear) struct submit submit = {0};
    struct submit_plan plan = {0};

    parse_flags(argc, argv, &submit);
    TRY(make_plan(&submit, &plan, error));
    if (submit.output_path)
        TRY(output_open(&submit.output, submit.output_path, OUTPUT_BINARY, error));
    return execute(&submit, &plan, error);
}

const struct command submit_command = {"submit", "Run attention on tensor files, or a smoke test",
                                       submit_run};
