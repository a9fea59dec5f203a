#include "reference/verdict.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <string.h>

#include "base/cleanup.h"
#include "proto/op/error.h"
#include "reference/element.h"

/* An output of a few elements, such as dsinks, is too small a sample of the input type's error: by luck it
 * may be almost none. It is sampled again on other rounding grids, until there are this many values. */
#define ENOUGH_SAMPLES 1024
#define MAX_GRIDS 16

struct deviation {
    double error, got, wanted;
    int64_t index;
};

/* The type that the op's products are computed in. */
static attnd_dtype working_type(const attnd_op *op)
{
    if (op->k_scale)
        return op->q->dtype == ATTND_BF16 ? ATTND_BF16 : ATTND_FP16;
    return op->k ? op->k->dtype : op->out ? op->out->dtype : ATTND_FP32;
}

static bool is_named(const struct reference_output *output, const char *name)
{
    return strcmp(output->name, name) == 0;
}

static bool is_logarithm(const struct reference_output *output)
{
    return is_named(output, "lse") || is_named(output, "stats");
}

/* A row's maximum need not be exact, so stats are judged by the lse that they stand for. */
static struct deviation deviation_at(const struct reference_output *exact, int64_t index)
{
    struct deviation at = {0, element_get(exact->tensor, index), exact->values[index], index};

    if (is_named(exact, "stats")) {
        at.got += log(element_get(exact->tensor, index + 1));
        at.wanted += log(exact->values[index + 1]);
    }
    if (exact->values[index] == REFERENCE_UNWRITTEN || at.got == at.wanted)
        return at;
    at.error = isfinite(at.got) && isfinite(at.wanted) ? fabs(at.got - at.wanted) : INFINITY;
    if (is_logarithm(exact) && isfinite(at.error))
        at.error /= fmax(1, fabs(at.wanted));
    return at;
}

static struct deviation worst_deviation(const struct reference_output *exact)
{
    int64_t count = element_count(exact->tensor), step = is_named(exact, "stats") ? 2 : 1;
    struct deviation worst = {0};

    for (int64_t index = 0; index < count; index += step) {
        struct deviation at = deviation_at(exact, index);

        if (at.error > worst.error)
            worst = at;
    }
    return worst;
}

static double bound_of(const attnd_op *op, const struct reference_output *exact, const double *plain)
{
    double largest = 0, plain_error = 0, step = ldexp(1, 1 - element_digits(working_type(op)));

    if (is_named(exact, "keep"))
        return 0;
    if (is_logarithm(exact))
        return working_type(op) == ATTND_FP32 ? 1e-4 : 2e-3;
    for (int64_t i = element_count(exact->tensor); i-- > 0;) {
        if (exact->values[i] == REFERENCE_UNWRITTEN)
            continue;
        largest = fmax(largest, fabs(exact->values[i]));
        plain_error = fmax(plain_error, fabs(plain[i] - exact->values[i]));
    }
    return step * largest + (is_named(exact, "out") ? 2 * plain_error + 1e-5 : 3 * plain_error + 1e-4);
}

static void format_index(const attnd_tensor *tensor, int64_t index, char *text, size_t capacity)
{
    int64_t step = element_count(tensor);
    size_t used = 0;

    for (uint32_t axis = 0; axis < tensor->rank && used < capacity; axis++) {
        step /= tensor->shape[axis];
        used += (size_t)snprintf(text + used, capacity - used, "%s%" PRId64, axis ? ", " : "", index / step);
        index %= step;
    }
}

static void finding_explain(struct finding *finding, const attnd_tensor *tensor, struct deviation worst)
{
    char index[64] = "";

    if (finding->error <= finding->bound) {
        snprintf(finding->text, sizeof finding->text, "%s is off by at most %.3g, within %.3g", finding->name,
                 finding->error, finding->bound);
        return;
    }
    format_index(tensor, worst.index, index, sizeof index);
    if (isnan(worst.wanted)) {
        snprintf(finding->text, sizeof finding->text,
                 "%s[%s] is NaN even in float64; an input holds a NaN or an infinity", finding->name, index);
        return;
    }
    snprintf(finding->text, sizeof finding->text,
             "%s[%s] is %.7g and should be %.7g: off by %.3g, allowed %.3g", finding->name, index, worst.got,
             worst.wanted, finding->error, finding->bound);
}

/* Widens each bound by one more sample of the input type's error. */
static void judge(const attnd_op *op, const struct reference *exact, const struct reference *plain,
                  struct verdict *verdict)
{
    verdict->passed = true;
    for (unsigned i = 0; i < exact->count; i++) {
        const struct reference_output *output = &exact->outputs[i];
        struct finding *finding = &verdict->findings[i];
        struct deviation worst = worst_deviation(output);

        finding->name = output->name;
        finding->error = worst.error;
        finding->bound = fmax(finding->bound, bound_of(op, output, plain->outputs[i].values));
        finding_explain(finding, output->tensor, worst);
        verdict->passed &= finding->error <= finding->bound;
    }
}

static bool needs_sample(const struct reference *exact, const struct verdict *verdict, int grids)
{
    for (unsigned i = 0; i < exact->count; i++)
        if (verdict->findings[i].error > verdict->findings[i].bound &&
            element_count(exact->outputs[i].tensor) * grids < ENOUGH_SAMPLES)
            return true;
    return false;
}

attnd_status verdict_reach(const attnd_op *op, void (*progress)(void *context, double fraction),
                           void *context, struct verdict *verdict, attnd_error *error)
{
    CLEANUP(reference_clear) struct reference exact = {0};
    struct reference_options options = {.progress = progress, .context = context};

    TRY(reference_evaluate(op, &options, &exact, error));
    *verdict = (struct verdict){.count = exact.count};

    /* Most results would pass even if the input type had no error, and then that need not be measured. */
    judge(op, &exact, &exact, verdict);
    options.digits = element_digits(working_type(op));
    for (int grid = 0; grid < MAX_GRIDS && needs_sample(&exact, verdict, grid); grid++) {
        CLEANUP(reference_clear) struct reference plain = {0};

        options.stretch = fmod(grid * (M_SQRT2 - 1), 1);
        TRY(reference_evaluate(op, &options, &plain, error));
        judge(op, &exact, &plain, verdict);
    }
    return ATTND_OK;
}
