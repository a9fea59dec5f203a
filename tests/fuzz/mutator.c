/* Changes a session as a tree, since changing its bytes would seldom leave it JSON. */
#include <jansson.h>
#include <string.h>

#include "base/macros.h"
#include "proto/op/op.h"
#include "proto/op/verb.h"
#include "tests/fuzz/fuzz.h"

/* Where a value is: in an array at `index`, or in an object under `key`. */
struct spot {
    json_t *parent, *value;
    size_t index;
    const char *key;
};

static unsigned state;

static unsigned pick(size_t count)
{
    REQUIRE(count > 0);
    return (unsigned)rand_r(&state) % count;
}

// NOLINTBEGIN(misc-no-recursion): JSON nests
static void draw_among(json_t *parent, struct spot *drawn, unsigned *seen)
{
    void *at = json_object_iter(parent);

    for (size_t i = 0; at || i < json_array_size(parent); i++, at = json_object_iter_next(parent, at)) {
        json_t *value = at ? json_object_iter_value(at) : json_array_get(parent, i);

        if (pick(++*seen) == 0)
            *drawn = (struct spot){parent, value, i, json_object_iter_key(at)};
        draw_among(value, drawn, seen);
    }
}

/* A length stays consistent among tensors only if it changes in all of them. */
static void replace_all(json_t *value, json_int_t old, json_int_t new)
{
    if (json_is_integer(value) && json_integer_value(value) == old)
        json_integer_set(value, new);
    for (size_t i = 0; i < json_array_size(value); i++)
        replace_all(json_array_get(value, i), old, new);
    for (void *at = json_object_iter(value); at; at = json_object_iter_next(value, at))
        if (strcmp(json_object_iter_key(at), "buffer") != 0)
            replace_all(json_object_iter_value(at), old, new);
}
// NOLINTEND(misc-no-recursion)

static struct spot draw(json_t *root)
{
    struct spot drawn = {0};
    unsigned seen = 0;

    draw_among(root, &drawn, &seen);
    return drawn;
}

static json_int_t invent_number(json_int_t old)
{
    switch (pick(5)) {
    case 0:
        return (json_int_t)((uint64_t)old + pick(5) - 2);
    case 1:
        return (json_int_t)((1ULL << pick(64)) + pick(3) - 1);
    case 2:
        return (json_int_t)(0 - (uint64_t)old);
    case 3:
        return pick(600);
    default:
        return pick(8);
    }
}

static const struct field *pick_field(void)
{
    const struct fields *fields = pick(4) ? &op_fields : &argument_fields;

    return &fields->list[pick(fields->count)];
}

static json_t *invent_word(void)
{
    static const char *const steps[] = {"@peer", "@close", "@wait", "@write"};
    const struct field *field;
    size_t count = 0;

    if (pick(8) == 0)
        return json_string(steps[pick(ARRAY_SIZE(steps))]);
    while (!(field = pick_field())->words)
        continue;
    while (field->words[count])
        count++;
    return json_string(field->words[pick(count)]);
}

/* Mostly a value of the same type as `old`. */
static json_t *invent(json_t *root, const json_t *old)
{
    static const double reals[] = {0, -1, 0.5, 1, 0.99999, 1e-40, 3e38, 1e300};

    switch (old && pick(8) ? json_typeof(old) : pick(JSON_NULL + 1)) {
    case JSON_INTEGER:
        return json_integer(invent_number(json_integer_value(old)));
    case JSON_REAL:
        return json_real(reals[pick(ARRAY_SIZE(reals))]);
    case JSON_STRING:
        return invent_word();
    case JSON_TRUE:
    case JSON_FALSE:
        return json_boolean(pick(2));
    default:
        return json_deep_copy(draw(root).value);
    }
}

/* A tensor gets strides, and any other map a field. */
static void add_entry(json_t *root, json_t *map, const json_t *like)
{
    size_t rank = json_array_size(json_object_get(map, "shape"));

    if (rank == 0) {
        json_object_set_new(map, pick_field()->name,
                            pick(2) ? json_deep_copy(like) : invent(root, draw(root).value));
        return;
    }

    json_t *strides = json_array();
    while (rank-- > 0)
        json_array_append_new(strides, json_integer(pick(2) ? 0 : invent_number(1)));
    json_object_set_new(map, "strides", strides);
}

static void mutate_spot(json_t *root, struct spot spot)
{
    unsigned choice = pick(8);

    if (choice == 0 && spot.key)
        json_object_del(spot.parent, spot.key);
    else if (choice == 0)
        json_array_remove(spot.parent, spot.index);
    else if (choice <= 2 && spot.key)
        add_entry(root, spot.parent, spot.value);
    else if (choice == 1)
        json_array_insert_new(spot.parent, spot.index, json_deep_copy(spot.value));
    else if (choice <= 4 && json_is_integer(spot.value))
        replace_all(root, json_integer_value(spot.value), invent_number(json_integer_value(spot.value)));
    else if (spot.key)
        json_object_set_new(spot.parent, spot.key, invent(root, spot.value));
    else
        json_array_set_new(spot.parent, spot.index, invent(root, spot.value));
}

static void move_step(json_t *steps)
{
    size_t count = json_array_size(steps), from = pick(count);
    json_t *step = pick(4) ? json_deep_copy(json_array_get(steps, from))
                           : json_pack("[s, {s: i}]", "free", "handle", pick(10));

    if (pick(2))
        json_array_remove(steps, from);
    json_array_insert_new(steps, pick(count), step);
}

size_t LLVMFuzzerCustomMutator(uint8_t *data, size_t size, size_t capacity, unsigned seed)
{
    json_t *steps = json_loadb((const char *)data, size, 0, NULL);

    state = seed;
    if (json_array_size(steps) > 0 && pick(6) == 0)
        move_step(steps);
    else if (json_array_size(steps) > 0)
        mutate_spot(steps, draw(steps));
    if (steps && json_dumpb(steps, NULL, 0, JSON_COMPACT) <= capacity)
        size = json_dumpb(steps, (char *)data, capacity, JSON_COMPACT);
    json_decref(steps);
    return size;
}
