#include "client/attnctl/metadata.h"

#include <ctype.h>
#include <math.h>
#include <string.h>

#include "base/cleanup.h"
#include "base/macros.h"
#include "client/attnctl/text.h"
#include "proto/op/error.h"

/* The format allows only strings, but some writers put numbers and lists there. */
static struct text text_of(const json_t *value)
{
    AUTO_FREE char *dumped = json_is_string(value) ? NULL : json_dumps(value, JSON_ENCODE_ANY);

    return text_escape(json_is_string(value) ? json_string_value(value) : dumped ? dumped : "?");
}

/* Whether `text`, without its case and punctuation, is one of `words`, such as " bshd shd ". */
static bool is_one_of(const char *text, const char *words)
{
    char word[32] = " ";
    size_t length = 1;

    for (; *text && length + 2 < sizeof word; text++)
        if (isalnum((unsigned char)*text))
            word[length++] = (char)tolower((unsigned char)*text);
    word[length] = ' ';
    return strstr(words, word);
}

static attnd_status apply_layout(const char *value, const char *path, struct op_flags *flags,
                                 attnd_error *error)
{
    attnd_layout layout = is_one_of(value, " bhsd hsd ") ? ATTND_BHSD : ATTND_BSHD;
    bool is_known = layout == ATTND_BHSD || is_one_of(value, " bshd shd thd ");

    if (!is_known && flags->has_layout && !flags->layout_file)
        return ATTND_OK;
    if (!is_known)
        return error_set(
            error, ATTND_INVALID,
            "%s has layout \"%s\" in its metadata, which is neither bshd nor bhsd; if the axes are "
            "in one of those orders, say which with --layout",
            path, value);
    if (flags->has_layout && flags->op.layout != layout)
        return error_set(
            error, ATTND_INVALID,
            "%s was saved as %s, in another layout than that of %s; if its metadata is wrong, pass "
            "--ignore-metadata",
            path, value, flags->layout_file ? flags->layout_file : "--layout");
    if (!flags->has_layout)
        flags->layout_file = path;
    flags->has_layout = true;
    flags->op.layout = layout;
    return ATTND_OK;
}

attnd_status metadata_apply_layout(json_t *metadata, const char *path, struct op_flags *flags,
                                   attnd_error *error)
{
    const char *key;
    json_t *value;

    json_object_foreach (metadata, key, value)
        if (is_one_of(key, " layout qkvlayout tensorlayout inputlayout qkvformat "))
            TRY(apply_layout(text_of(value).string, path, flags, error));
    return ATTND_OK;
}

/* Whether a value leaves its option unset: "False", "None", or numbers that are all `neutral`. */
static bool is_unset(const char *value, double neutral)
{
    if (is_one_of(value, " false no none null nonenone bottomright  "))
        return true;
    for (char *end;; value = end) {
        value += strspn(value, "([, ])");
        if (!*value)
            return true;
        if (strtod(value, &end) != neutral || end == value)
            return false;
    }
}

attnd_status metadata_check_options(json_t *metadata, const char *path, const attnd_op *op,
                                    attnd_error *error)
{
    const struct {
        const char *keys, *flag;
        bool is_given;
        double neutral;
    } options[] = {
        {" causal iscausal ", "--causal", op->causal, 0},
        {" align ", "--align", op->align != 0 || op->has_q_start, 0},
        {" qstart ", "--q-start", op->has_q_start, NAN},
        {" kstart ", "--k-start", op->has_k_start, 0},
        {" window windowsize windowleft windowright slidingwindow ", "--window",
         op->has_window_left || op->has_window_right, -1},
        {" blockq ", "--block-q", op->block_q != 0, 128},
        {" blockk ", "--block-k", op->block_k != 0, 128},
        {" scale softmaxscale smscale ", "--scale", op->has_scale, NAN},
        {" softcap ", "--softcap", op->softcap != 0, 0},
        {" dropout dropoutp ", "--dropout", op->dropout != 0, 0},
    };
    const char *key;
    json_t *value;

    json_object_foreach (metadata, key, value)
        for (size_t i = 0; i < ARRAY_SIZE(options); i++)
            if (!options[i].is_given && is_one_of(key, options[i].keys) &&
                !is_unset(text_of(value).string, options[i].neutral))
                return error_set(
                    error, ATTND_INVALID,
                    "%s has %s \"%s\" in its metadata, but attnctl takes that only as a flag; pass %s, "
                    "or --ignore-metadata",
                    path, text_escape(key).string, text_of(value).string, options[i].flag);
    return ATTND_OK;
}
