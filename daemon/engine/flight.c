#include "daemon/engine/flight.h"

#include "daemon/engine/op_task.h"
#include "daemon/engine/queue.h"
#include "daemon/engine/worker.h"
#include "os/clock.h"
#include "proto/op/error.h"

void flights_init(struct worker *worker)
{
    list_init(&worker->flying);
    list_init(&worker->grounded);
    for (unsigned i = 0; i < FLIGHTS_MAX; i++)
        list_append(&worker->grounded, &worker->flights[i].link);
}

static void flights_share_time(struct worker *worker)
{
    uint64_t elapsed = worker->now - worker->billed_until;

    worker->billed_until = worker->now;
    list_for_each (struct flight, flight, &worker->flying, link)
        flight->device_ns += elapsed / worker->flying_count;
}

static enum capacity flights_room(const struct worker *worker)
{
    unsigned urgent = 0;

    list_for_each (struct flight, flight, &worker->flying, link)
        urgent += flight->slice.urgent;
    return scheduler_capacity(&worker->scheduler, worker->flying_count, urgent);
}

/* Drops the works that cannot start after all. */
static void flight_board(struct flight *flight)
{
    struct slice *slice = &flight->slice;
    unsigned count = slice->count;

    slice->count = 0;
    for (unsigned i = 0; i < count; i++) {
        struct queue *queue = CONTAINER_OF(flight->entries[i], struct queue, entry);

        if (op_task_board(queue_op(queue), count) == ATTND_OK) {
            flight->entries[slice->count] = &queue->entry;
            slice->works[slice->count++] = slice->works[i];
        } else {
            queue_resume(queue);
        }
    }
}

bool flights_launch(struct worker *worker)
{
    struct flight *flight = list_first(&worker->grounded, struct flight, link);

    if (!flight || !scheduler_pick(&worker->scheduler, flights_room(worker), worker->now, &flight->slice,
                                   flight->entries))
        return false;

    worker->now = clock_ns();
    flight_board(flight);
    if (flight->slice.count == 0 || worker_is_lost(worker))
        return true;
    flights_share_time(worker);
    flight->launched_ns = worker->now;
    flight->device_ns = 0;
    list_remove(&flight->link);
    list_append(&worker->flying, &flight->link);
    worker->flying_count++;
    counter_add(&worker->launches, 1);
    worker->device->ops->launch(worker->device, &flight->slice);
    return true;
}

/* Works that shared a slice pay in proportion to their estimated costs. */
static void flight_land(struct worker *worker, struct flight *flight)
{
    const struct slice *slice = &flight->slice;
    double total_cost = 0;

    flights_share_time(worker);
    list_remove(&flight->link);
    list_append(&worker->grounded, &flight->link);
    worker->flying_count--;

    for (unsigned i = 0; i < slice->count; i++) {
        total_cost += (double)slice->works[i]->cost_ns + 1;
        worker_note_error(worker, &slice->works[i]->error);
    }
    for (unsigned i = 0; i < slice->count && !worker_is_lost(worker); i++) {
        double part = ((double)slice->works[i]->cost_ns + 1) / total_cost;

        op_task_bill(queue_op(CONTAINER_OF(flight->entries[i], struct queue, entry)),
                     (uint64_t)((double)flight->device_ns * part));
        queue_resume(CONTAINER_OF(flight->entries[i], struct queue, entry));
    }
}

attnd_status flight_report_hang(const struct worker *worker, attnd_error *error)
{
    return error_set(error, ATTND_DEVICE, "%s hangs: it has not answered for %g s (--hang-timeout)",
                     worker->device->info.name, (double)worker->engine->hang_ns / NS_PER_S);
}

bool flights_reap(struct worker *worker)
{
    bool any = false;

    list_for_each_safe (struct flight, flight, &worker->flying, link) {
        if (worker_is_lost(worker))
            break;
        if (worker->device->ops->reap(worker->device, &flight->slice)) {
            flight_land(worker, flight);
            any = true;
        } else if (worker->now - flight->launched_ns > worker->engine->hang_ns) {
            attnd_error hang = ATTND_ERROR_INIT;

            flight_report_hang(worker, &hang);
            worker_note_error(worker, &hang);
        }
    }
    return any;
}

uint64_t flights_youngest_age(const struct worker *worker)
{
    if (worker->flying_count == 0)
        return UINT64_MAX;
    return worker->now - CONTAINER_OF(worker->flying.prev, struct flight, link)->launched_ns;
}
