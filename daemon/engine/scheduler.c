#include "daemon/engine/scheduler.h"

#include "os/clock.h"

/* A slice when no short op is expected. It bounds the wait of the first that comes, and of a cancellation. */
#define LONG_SLICE_NS (20 * NS_PER_MS)

/* A client that has sent a short op will send more. For this long, others' slices are no longer than it was.
 */
#define MEMORY_NS NS_PER_S

/* The most virtual time that a user can save up by not using the device. It must outlast a long slice or two.
 */
#define CREDIT_NS (50 * NS_PER_MS)

/* An interactive queue goes first unless it, or its user, is this far ahead of another. Among its user's own
 * queues it pays an eighth, so that it leads without starving them. */
#define INTERACTIVE_LEAD_NS (5 * NS_PER_MS)
#define INTERACTIVE_DISCOUNT 8

/* Short ops run beside a long op's slice for up to this fraction of it, and then wait for its end. Without a
 * bound, one client that decodes without pause would halve the speed of a prefill. */
#define YIELD_DIVISOR 4

/* An op may join a batch out of turn, until its queue is this many short slices ahead of the user's next. */
#define BATCH_LEAD_SLICES 8

void scheduler_init(struct scheduler *scheduler, const struct device_info *info)
{
    *scheduler = (struct scheduler){.info = info, .clock = CREDIT_NS};
    list_init(&scheduler->ready);
    list_init(&scheduler->competitors);
}

static void limit_credit(uint64_t *virtual_ns, uint64_t clock, uint64_t credit_ns)
{
    if (*virtual_ns + credit_ns < clock)
        *virtual_ns = clock - credit_ns;
}

/* A new queue starts where the last of its priority left off. A client that makes a queue for each op thus
 * pays as if it had kept one, and cannot hold the clock still for those that are ahead of it. */
void scheduler_enter(struct scheduler *scheduler, struct scheduler_entry *entry)
{
    struct share *share = entry->share;

    if (list_is_empty(&share->link))
        list_append(&scheduler->competitors, &share->link);
    scheduler->busy_queues++;
    if (share->busy_queues++ == 0)
        share->burst_ns = 0;
    if (!entry->has_entered)
        entry->virtual_ns = MAX(share->queue_clock, share->departed_ns[entry->is_interactive]);
    entry->has_entered = true;
    scheduler_return(scheduler, entry);
}

/* A queue saves up one short slice: enough to go first after a round trip, and not to hold the others up. */
void scheduler_return(struct scheduler *scheduler, struct scheduler_entry *entry)
{
    limit_credit(&entry->virtual_ns, entry->share->queue_clock, scheduler->info->slice_ns);
    list_append(&scheduler->ready, &entry->link);
}

void scheduler_leave(struct scheduler *scheduler, struct scheduler_entry *entry, uint64_t now)
{
    struct share *share = entry->share;

    list_remove(&entry->link);
    scheduler->busy_queues--;
    share->busy_queues--;
    share->idle_since = now;
    share->departed_ns[entry->is_interactive] =
        MAX(share->departed_ns[entry->is_interactive], entry->virtual_ns);
}

static bool entry_is_short(const struct scheduler *scheduler, const struct scheduler_entry *entry)
{
    return entry->work->cost_ns <= scheduler->info->slice_ns;
}

void scheduler_bill(struct scheduler *scheduler, struct scheduler_entry *entry, uint64_t device_ns)
{
    if (entry_is_short(scheduler, entry))
        scheduler->yield_left_ns -= MIN(scheduler->yield_left_ns, device_ns);
    entry->share->burst_ns += device_ns;
    entry->share->virtual_ns += device_ns * WEIGHT_DEFAULT / counter_get(&entry->account->weight);
    entry->virtual_ns += entry->is_interactive ? device_ns / INTERACTIVE_DISCOUNT : device_ns;
}

/* The least virtual time among those who want the device. A user who waits for each result before sending the
 * next op is away for a round trip each time, and still counts: otherwise a user with many connections would
 * fill the device in every such gap. */
static uint64_t scheduler_floor(struct scheduler *scheduler, uint64_t now)
{
    uint64_t floor = UINT64_MAX;

    list_for_each_safe (struct share, share, &scheduler->competitors, link) {
        if (share->busy_queues == 0 && now - share->idle_since > scheduler->info->slice_ns / 2) {
            list_remove(&share->link);
            continue;
        }
        limit_credit(&share->virtual_ns, scheduler->clock, CREDIT_NS);
        floor = MIN(floor, share->virtual_ns);
    }
    return floor;
}

static int64_t share_rank(const struct share *share)
{
    return (int64_t)(share->virtual_ns - (share->has_interactive ? INTERACTIVE_LEAD_NS : 0));
}

static int64_t entry_rank(const struct scheduler_entry *entry)
{
    return (int64_t)(entry->virtual_ns - (entry->is_interactive ? INTERACTIVE_LEAD_NS : 0));
}

/* A user who is ahead gets the device only when it would otherwise be idle, and then briefly and alone. */
static bool entry_is_ahead(const struct scheduler *scheduler, const struct scheduler_entry *entry,
                           uint64_t floor)
{
    return share_rank(entry->share) > (int64_t)(floor + scheduler->info->slice_ns);
}

static bool entry_is_urgent(const struct scheduler *scheduler, const struct scheduler_entry *entry)
{
    return entry->is_interactive || entry_is_short(scheduler, entry);
}

/* An idle device waits a moment for a user who is behind and whose results have just gone out, rather than
 * start a slice that would keep that user waiting again. A long op is held back only for a batch: single
 * steps can pass it. */
static bool scheduler_awaits_another(const struct scheduler *scheduler, const struct scheduler_entry *lead,
                                     uint64_t now)
{
    uint64_t wait_ns = scheduler->info->slice_ns / 16;
    uint64_t worth_ns = entry_is_short(scheduler, lead) ? wait_ns / 2 : 4 * wait_ns;

    list_for_each (struct share, share, &scheduler->competitors, link)
        if (share->busy_queues == 0 && now - share->idle_since < wait_ns && share->burst_ns >= worth_ns &&
            entry_is_ahead(scheduler, lead, share->virtual_ns))
            return true;
    return false;
}

/* Finds each user's next queue. A user ranks as interactive while any such queue of theirs is ready, since
 * that queue also waits for the bulk slices that are due before it. */
static void scheduler_rank_queues(struct scheduler *scheduler, enum capacity capacity)
{
    list_for_each (struct share, share, &scheduler->competitors, link) {
        share->next = NULL;
        share->has_interactive = false;
    }
    list_for_each (struct scheduler_entry, entry, &scheduler->ready, link) {
        struct share *share = entry->share;

        if ((capacity == CAPACITY_URGENT_ONLY && !entry_is_urgent(scheduler, entry)) ||
            !write_locks_are_available(entry->locks))
            continue;
        share->has_interactive |= entry->is_interactive;
        if (!share->next || entry_rank(entry) < entry_rank(share->next))
            share->next = entry;
    }
}

static struct scheduler_entry *scheduler_find_lead(struct scheduler *scheduler, enum capacity capacity,
                                                   uint64_t floor)
{
    struct scheduler_entry *lead = NULL;

    scheduler_rank_queues(scheduler, capacity);
    list_for_each (struct share, share, &scheduler->competitors, link)
        if (share->next && (!lead || share_rank(share) < share_rank(lead->share)))
            lead = share->next;
    return lead && (capacity == CAPACITY_IDLE || !entry_is_ahead(scheduler, lead, floor)) ? lead : NULL;
}

static uint64_t recent_cost(const struct recent_op *op, uint64_t now)
{
    return now < op->until ? op->cost_ns : LONG_SLICE_NS;
}

static void scheduler_remember(struct scheduler *scheduler, const struct scheduler_entry *entry, uint64_t now)
{
    struct recent_op *shortest = scheduler->shortest;
    uint64_t id = entry->id, cost_ns = entry->is_interactive ? 0 : entry->work->cost_ns;
    bool is_second =
        shortest[0].queue_id != id &&
        (shortest[1].queue_id == id || recent_cost(&shortest[1], now) >= recent_cost(&shortest[0], now));

    /* Some leeway, because decode steps grow. */
    cost_ns = MAX(cost_ns, scheduler->info->slice_ns);
    if (cost_ns <= 2 * recent_cost(&shortest[is_second], now))
        shortest[is_second] = (struct recent_op){id, cost_ns, now + MEMORY_NS};
}

void scheduler_forget(struct scheduler *scheduler, struct scheduler_entry *entry)
{
    entry->has_entered = false;
    for (size_t i = 0; i < ARRAY_SIZE(scheduler->shortest); i++)
        if (scheduler->shortest[i].queue_id == entry->id)
            scheduler->shortest[i].until = 0;
}

static uint64_t scheduler_budget(const struct scheduler *scheduler, const struct scheduler_entry *lead,
                                 uint64_t floor, uint64_t now)
{
    uint64_t budget_ns = entry_is_ahead(scheduler, lead, floor) ? scheduler->info->slice_ns : LONG_SLICE_NS;

    for (size_t i = 0; i < ARRAY_SIZE(scheduler->shortest); i++)
        if (scheduler->shortest[i].queue_id != lead->id)
            budget_ns = MIN(budget_ns, recent_cost(&scheduler->shortest[i], now));
    return budget_ns;
}

static void scheduler_take(struct scheduler *scheduler, struct scheduler_entry *entry, uint64_t now,
                           struct slice *slice, struct scheduler_entry **entries)
{
    struct share *share = entry->share;

    share->queue_clock = (uint64_t)MAX((int64_t)share->queue_clock, entry_rank(share->next));
    list_remove(&entry->link);
    write_locks_take(entry->locks);
    entries[slice->count] = entry;
    slice->works[slice->count++] = entry->work;
    slice->urgent |= entry_is_urgent(scheduler, entry);
    scheduler_remember(scheduler, entry, now);
}

/* Only what is waiting already: a lone op never waits for others to join it. The busy queues are spread over
 * as many slices as the device takes at once, or it would idle while one batch of them all is answered and
 * sent again. */
static void scheduler_fill_batch(struct scheduler *scheduler, uint64_t floor, uint64_t now,
                                 struct slice *slice, struct scheduler_entry **entries)
{
    uint64_t key = slice->works[0]->batch_key, cost_ns = slice->works[0]->cost_ns;
    unsigned most = MIN(DIV_UP(scheduler->busy_queues, scheduler->info->depth), SLICE_MAX_WORKS);
    int64_t lead_ns = (int64_t)(BATCH_LEAD_SLICES * scheduler->info->slice_ns);

    list_for_each_safe (struct scheduler_entry, entry, &scheduler->ready, link) {
        if (slice->count >= most)
            return;
        if (entry->batch_key != key || entry_is_ahead(scheduler, entry, floor) ||
            cost_ns + entry->work->cost_ns > scheduler->info->slice_ns ||
            !write_locks_are_available(entry->locks) ||
            entry_rank(entry) > entry_rank(entry->share->next) + lead_ns)
            continue;
        cost_ns += entry->work->cost_ns;
        scheduler_take(scheduler, entry, now, slice, entries);
    }
}

enum capacity scheduler_capacity(const struct scheduler *scheduler, unsigned in_flight, unsigned urgent)
{
    unsigned depth = scheduler->info->depth;

    if (in_flight > urgent && scheduler->yield_left_ns == 0)
        return CAPACITY_NONE;
    if (in_flight < depth)
        return in_flight == 0 ? CAPACITY_IDLE : CAPACITY_BESIDE;
    return in_flight == depth && depth > 1 && urgent == 0 ? CAPACITY_URGENT_ONLY : CAPACITY_NONE;
}

bool scheduler_pick(struct scheduler *scheduler, enum capacity capacity, uint64_t now, struct slice *slice,
                    struct scheduler_entry *entries[SLICE_MAX_WORKS])
{
    if (capacity == CAPACITY_NONE || list_is_empty(&scheduler->ready))
        return false;

    uint64_t floor = scheduler_floor(scheduler, now);
    struct scheduler_entry *lead = scheduler_find_lead(scheduler, capacity, floor);
    if (!lead || scheduler_awaits_another(scheduler, lead, now))
        return false;

    scheduler->clock = MAX(scheduler->clock, lead->share->virtual_ns);
    slice->count = 0;
    slice->urgent = false;
    slice->state = NULL;
    slice->budget_ns = scheduler_budget(scheduler, lead, floor, now);
    scheduler_take(scheduler, lead, now, slice, entries);
    if (!slice->urgent)
        scheduler->yield_left_ns = slice->budget_ns / YIELD_DIVISOR;
    if (lead->batch_key)
        scheduler_fill_batch(scheduler, floor, now, slice, entries);
    return true;
}
