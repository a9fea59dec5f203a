/* The scheduler against a simulated device and clients, on a clock of its own, so that shares of time can be
 * asserted exactly. The device splits its speed evenly between the slices in flight, as the worker bills it.
 */
#include "daemon/engine/scheduler.h"
#include "reference/noise.h"
#include "tests/support/harness.h"

#define SLICE_NS (300 * NS_PER_US)
#define TICK_NS NS_PER_US
#define ROUND_TRIP_NS (5 * NS_PER_US) /* through a lane */
#define DECODE_NS (10 * NS_PER_US)
#define PREFILL_NS (7 * NS_PER_MS)
#define MOST_CLIENTS 32

/* It waits for each op, and sends the next a round trip later. */
struct client {
    struct scheduler_entry entry;
    struct work work;
    uint64_t cost_ns, left_ns;
    uint64_t pause_ns; /* between ops, beyond the round trip */
    uint64_t sends_at; /* CLOCK_NEVER while its op is in the daemon */
    uint64_t sent_at, worst_latency_ns, device_ns;
    uint64_t ready_at, worst_wait_ns;         /* for a slice; CLOCK_NEVER while it waits for none */
    void (*before_op)(struct client *client); /* may be NULL */
};

struct running {
    struct slice slice;
    struct scheduler_entry *entries[SLICE_MAX_WORKS];
    int64_t left_ns;
};

static struct device_info info = {.slice_ns = SLICE_NS};
static struct scheduler scheduler;
static struct write_locks no_locks;
static struct account users[2];
static struct client clients[MOST_CLIENTS];
static struct running running[GPU_DEPTH + 1];
static unsigned client_count, running_count, largest_batch;
static uint64_t now = NS_PER_S, last_id;
static struct noise noise;

static void start(unsigned depth)
{
    info.depth = depth;
    scheduler_init(&scheduler, &info);
    for (uid_t uid = 0; uid < 2; uid++)
        account_init(&users[uid], uid, NULL);
}

static void open_queue(struct client *client, struct account *user, bool is_interactive)
{
    scheduler_forget(&scheduler, &client->entry);
    client->entry = (struct scheduler_entry){
        .id = ++last_id,
        .account = user,
        .share = user->shares,
        .is_interactive = is_interactive,
        .work = &client->work,
        .locks = &no_locks,
    };
}

static void reconnect(struct client *client)
{
    open_queue(client, &users[client->entry.account - users], client->entry.is_interactive);
}

static struct client *add_clients(unsigned user, unsigned count, uint64_t cost_ns)
{
    for (; count > 0; count--) {
        struct client *client = &clients[client_count++];

        open_queue(client, &users[user], false);
        client->cost_ns = cost_ns;
        client->ready_at = CLOCK_NEVER;
    }
    return &clients[client_count - 1];
}

/* A wait that has not ended counts too. */
static uint64_t worst_wait_ns(const struct client *client)
{
    return MAX(client->worst_wait_ns, now - MIN(now, client->ready_at));
}

static uint64_t part_ns(const struct running *dispatch, unsigned index)
{
    return MIN(CONTAINER_OF(dispatch->entries[index], struct client, entry)->left_ns,
               dispatch->slice.budget_ns);
}

static bool launch(void)
{
    struct running *dispatch = &running[running_count];
    unsigned urgent = 0;

    for (unsigned i = 0; i < running_count; i++)
        urgent += running[i].slice.urgent;
    if (!scheduler_pick(&scheduler, scheduler_capacity(&scheduler, running_count, urgent), now,
                        &dispatch->slice, dispatch->entries))
        return false;
    dispatch->left_ns = 0;
    for (unsigned i = 0; i < dispatch->slice.count; i++) {
        struct client *client = CONTAINER_OF(dispatch->entries[i], struct client, entry);

        dispatch->left_ns += (int64_t)part_ns(dispatch, i);
        client->worst_wait_ns = worst_wait_ns(client);
        client->ready_at = CLOCK_NEVER;
    }
    largest_batch = MAX(largest_batch, dispatch->slice.count);
    running_count++;
    return true;
}

static void complete(const struct running *dispatch)
{
    for (unsigned i = 0; i < dispatch->slice.count; i++) {
        struct client *client = CONTAINER_OF(dispatch->entries[i], struct client, entry);
        uint64_t spent = part_ns(dispatch, i);

        scheduler_bill(&scheduler, &client->entry, spent);
        client->device_ns += spent;
        client->left_ns -= spent;
        client->entry.batch_key = 0;
        if (client->left_ns > 0) {
            client->ready_at = now;
            scheduler_return(&scheduler, &client->entry);
            continue;
        }
        scheduler_leave(&scheduler, &client->entry, now);
        client->worst_latency_ns = MAX(client->worst_latency_ns, now - client->sent_at);
        client->sends_at = now + ROUND_TRIP_NS + client->pause_ns;
    }
}

static void tick(void)
{
    for (struct client *client = clients; client < clients + client_count; client++) {
        if (now < client->sends_at)
            continue;
        client->sends_at = CLOCK_NEVER;
        client->sent_at = client->ready_at = now;
        if (client->before_op)
            client->before_op(client);
        client->left_ns = client->work.cost_ns = client->cost_ns;
        client->entry.batch_key = client->work.batch_key = client->cost_ns <= SLICE_NS;
        scheduler_enter(&scheduler, &client->entry);
    }
    while (launch())
        continue;
    now += TICK_NS;
    for (unsigned i = 0; i < running_count; i++)
        running[i].left_ns -= (int64_t)(TICK_NS / running_count);
    for (unsigned i = running_count; i-- > 0;) {
        if (running[i].left_ns <= 0) {
            complete(&running[i]);
            running[i] = running[--running_count];
        }
    }
}

/* Lets things settle, and then measures for a second. */
static void simulate(void)
{
    for (int is_measuring = 0; is_measuring < 2; is_measuring++) {
        for (unsigned i = 0; i < client_count; i++)
            clients[i].device_ns = clients[i].worst_latency_ns = 0;
        for (uint64_t end = now + NS_PER_S; now < end;)
            tick();
    }
}

static double device_share(unsigned user)
{
    uint64_t sum = 0;

    for (unsigned i = 0; i < client_count; i++)
        sum += clients[i].entry.account == &users[user] ? clients[i].device_ns : 0;
    return (double)sum / NS_PER_S;
}

/* In the loop tests, an even index is a device of depth 1, like the CPU, and an odd one a GPU. */
START_TEST(equal_users_get_equal_time_whatever_their_connections)
{
    static const uint64_t costs[][2] = {{DECODE_NS, DECODE_NS},
                                        {PREFILL_NS, DECODE_NS},
                                        {PREFILL_NS, PREFILL_NS},
                                        {NS_PER_MS, 10 * PREFILL_NS},
                                        {200 * NS_PER_US, 200 * NS_PER_US}};

    start(_i % 2 ? GPU_DEPTH : 1);
    add_clients(0, 1, costs[_i / 2][0]);
    add_clients(1, 12, costs[_i / 2][1]);
    simulate();
    ck_assert_double_eq_tol(device_share(0) / device_share(1), 1, 0.1);
    ck_assert_double_gt(device_share(0) + device_share(1), 0.6);
}
END_TEST

START_TEST(time_that_a_light_user_leaves_goes_to_a_busy_one)
{
    start(_i ? GPU_DEPTH : 1);

    struct client *light = add_clients(0, 1, DECODE_NS);
    light->pause_ns = NS_PER_MS;
    add_clients(1, 12, DECODE_NS);
    simulate();
    ck_assert_uint_lt(light->worst_latency_ns, SLICE_NS);
    ck_assert_double_gt(device_share(1), 0.9);
}
END_TEST

START_TEST(weights_divide_the_time)
{
    start(_i ? GPU_DEPTH : 1);
    counter_set(&users[0].weight, 3ULL * WEIGHT_DEFAULT);
    add_clients(0, 1, PREFILL_NS);
    add_clients(1, 4, PREFILL_NS);
    simulate();
    ck_assert_double_eq_tol(device_share(0), 0.75, 0.04);
    ck_assert_double_eq_tol(device_share(1), 0.25, 0.04);
}
END_TEST

START_TEST(an_idle_user_saves_up_little)
{
    start(GPU_DEPTH);
    add_clients(0, 1, PREFILL_NS);
    simulate();
    add_clients(1, 1, PREFILL_NS);
    clients[0].worst_latency_ns = 0;
    for (uint64_t end = now + NS_PER_S; now < end;)
        tick();
    ck_assert_uint_lt(clients[0].worst_latency_ns, 100 * NS_PER_MS);
}
END_TEST

/* The decoder is of the same user in the first two rounds, and of another in the last two. */
START_TEST(a_decoder_waits_one_slice_beside_prefills)
{
    start(_i % 2 ? GPU_DEPTH : 1);

    const struct client *prefill = add_clients(0, 1, PREFILL_NS),
                        *decoder = add_clients((unsigned)_i / 2, 1, DECODE_NS);
    simulate();
    ck_assert_uint_lt(decoder->worst_latency_ns, 2 * SLICE_NS);
    ck_assert_uint_gt(prefill->device_ns, 7 * NS_PER_S / 10);
}
END_TEST

START_TEST(slices_are_as_long_as_the_ops_that_wait_for_them)
{
    start(1);
    add_clients(0, 1, 100 * NS_PER_MS);

    struct client *middling = add_clients(0, 1, 3 * SLICE_NS);
    simulate();
    ck_assert_uint_lt(middling->worst_latency_ns, 10 * SLICE_NS);

    while (middling->sends_at == CLOCK_NEVER)
        tick();
    client_count--;
    scheduler_forget(&scheduler, &middling->entry);
    for (uint64_t end = now + 10 * SLICE_NS; now < end;)
        tick();
    ck_assert_uint_eq(running[0].slice.budget_ns, 20 * NS_PER_MS);
}
END_TEST

START_TEST(interactive_work_leads_without_starving_bulk)
{
    start(1);

    struct client *bulk = add_clients(0, 1, PREFILL_NS), *interactive = add_clients(0, 1, PREFILL_NS);
    interactive->entry.is_interactive = true;
    simulate();
    ck_assert_uint_gt(interactive->device_ns, 5 * bulk->device_ns);
    ck_assert_uint_gt(bulk->device_ns, NS_PER_S / 20);
}
END_TEST

START_TEST(waiting_ops_share_a_launch_and_a_lone_one_does_not_wait)
{
    start(GPU_DEPTH);
    add_clients(0, 1, DECODE_NS);
    simulate();
    ck_assert_uint_eq(clients[0].worst_latency_ns, DECODE_NS);
    add_clients(0, 5, DECODE_NS);
    add_clients(1, 6, DECODE_NS);
    simulate();
    ck_assert_uint_eq(largest_batch, 4);
    ck_assert_double_gt(device_share(0) + device_share(1), 0.9);
}
END_TEST

/* Rounds differ in the device, and in the priority of the old queue and of the new ones. */
START_TEST(a_queue_for_each_op_gains_nothing_over_an_old_one)
{
    start(_i % 2 ? GPU_DEPTH : 1);

    struct client *old = add_clients(0, 1, PREFILL_NS);
    old->entry.is_interactive = _i & 2;
    simulate();
    for (unsigned i = 0; i < 8; i++)
        add_clients(0, 1, NS_PER_MS)->entry.is_interactive = _i & 4;
    simulate();

    const uint64_t beside_kept_ns = old->device_ns;
    for (unsigned i = 1; i < client_count; i++)
        clients[i].before_op = reconnect;
    simulate();
    ck_assert_uint_gt(beside_kept_ns, NS_PER_S / 100);
    ck_assert_uint_gt(old->device_ns, beside_kept_ns * 8 / 10);
}
END_TEST

START_TEST(a_new_interactive_queue_goes_first)
{
    start(1);
    add_clients(0, 8, 20 * NS_PER_MS);
    simulate();

    struct client *newcomer = add_clients(0, 1, DECODE_NS);
    newcomer->entry.is_interactive = true;
    simulate();
    ck_assert_uint_le(worst_wait_ns(newcomer), 20 * NS_PER_MS + SLICE_NS);
}
END_TEST

/* Beside another user, whose batches it joins in round 0 and whom it leads as an interactive queue in
 * round 1. */
START_TEST(a_users_decoder_does_not_starve_that_users_prefill)
{
    start(1);
    add_clients(0, 4, _i ? PREFILL_NS : DECODE_NS);
    for (unsigned i = 0; i < 4; i++)
        add_clients(1, 1, 5 * DECODE_NS)->entry.is_interactive = _i;

    const struct client *prefill = add_clients(1, 1, PREFILL_NS);
    simulate();
    ck_assert_double_gt((double)prefill->device_ns / NS_PER_S, 0.8 * device_share(1) / (_i ? 33 : 5));
}
END_TEST

/* What the clients of one round are like. */
static struct {
    unsigned users;
    uint64_t longest_op_ns;
    double reconnects, interactive, pauses; /* probabilities */
} crowd;

static void change_at_random(struct client *client)
{
    /* The first keeps its queue throughout. */
    if (client != clients && noise_uniform(&noise) < crowd.reconnects)
        open_queue(client, &users[noise_bits(&noise) % crowd.users],
                   noise_uniform(&noise) < crowd.interactive);
    client->cost_ns = MAX(crowd.longest_op_ns >> noise_bits(&noise) % 8, TICK_NS);
    client->pause_ns = noise_uniform(&noise) < crowd.pauses ? noise_bits(&noise) % (100 * NS_PER_MS) : 0;
}

/* A queue is ahead of its user's others by at most its last slice, what it gained in batches, their credit
 * and an interactive lead. Each of them may catch up by that much, at its own rate, and run one slice more.
 * Another user gets as much again, and what that user has saved up. */
static uint64_t wait_bound_ns(void)
{
    const uint64_t slice_ns = MIN(crowd.longest_op_ns, 20 * NS_PER_MS);
    const uint64_t ahead_ns = slice_ns + 9 * SLICE_NS + (crowd.interactive > 0 ? 5 * NS_PER_MS : 0);
    const uint64_t own_ns = (client_count - 1) * (ahead_ns * (crowd.interactive > 0 ? 8 : 1) + slice_ns);

    return crowd.users * own_ns + (crowd.users - 1) * (50 * NS_PER_MS + slice_ns);
}

START_TEST(no_queue_waits_long_among_random_arrivals_and_departures)
{
    noise.state = (uint64_t)_i;
    start(_i % 2 ? GPU_DEPTH : 1);
    crowd.users = 1 + noise_bits(&noise) % 2;
    crowd.longest_op_ns = 40 * NS_PER_MS >> noise_bits(&noise) % 9;
    crowd.reconnects = noise_bits(&noise) % 2 ? 1 : noise_uniform(&noise);
    crowd.interactive = noise_bits(&noise) % 2 ? 0 : noise_uniform(&noise);
    crowd.pauses = noise_bits(&noise) % 2 ? 0 : noise_uniform(&noise) / 100;
    for (uint64_t count = 3 + noise_bits(&noise) % 8; count > 0; count--)
        add_clients(0, 1, 0)->before_op = change_at_random;
    clients->entry.is_interactive = noise_uniform(&noise) < crowd.interactive;

    for (uint64_t end = now + MAX(2 * wait_bound_ns(), NS_PER_S); now < end;)
        tick();
    for (unsigned i = 0; i < client_count; i++)
        ck_assert_uint_le(worst_wait_ns(&clients[i]), wait_bound_ns());
}
END_TEST

int main(void)
{
    TCase *cases = tcase_create("scheduler");

    tcase_add_loop_test(cases, equal_users_get_equal_time_whatever_their_connections, 0, 10);
    tcase_add_loop_test(cases, time_that_a_light_user_leaves_goes_to_a_busy_one, 0, 2);
    tcase_add_loop_test(cases, weights_divide_the_time, 0, 2);
    tcase_add_test(cases, an_idle_user_saves_up_little);
    tcase_add_loop_test(cases, a_decoder_waits_one_slice_beside_prefills, 0, 4);
    tcase_add_test(cases, slices_are_as_long_as_the_ops_that_wait_for_them);
    tcase_add_test(cases, interactive_work_leads_without_starving_bulk);
    tcase_add_test(cases, waiting_ops_share_a_launch_and_a_lone_one_does_not_wait);
    tcase_add_loop_test(cases, a_queue_for_each_op_gains_nothing_over_an_old_one, 0, 8);
    tcase_add_test(cases, a_new_interactive_queue_goes_first);
    tcase_add_loop_test(cases, a_users_decoder_does_not_starve_that_users_prefill, 0, 2);
    tcase_add_loop_test(cases, no_queue_waits_long_among_random_arrivals_and_departures, 0, 64);
    return harness_run_case("scheduler", cases);
}
