/* A flight is a slice on a device, with the queues that wait for it. Only the device's worker touches it. */
#pragma once

#include "base/list.h"
#include "daemon/device/work.h"

struct scheduler_entry;
struct worker;

#define FLIGHTS_MAX 8

struct flight {
    struct list link;
    struct slice slice;
    struct scheduler_entry *entries[SLICE_MAX_WORKS];
    uint64_t launched_ns;
    uint64_t device_ns; /* its share of the time since: slices in flight together split it evenly */
};

void flights_init(struct worker *worker);

/* Launches one slice, if the scheduler has one for which the device has room. */
bool flights_launch(struct worker *worker);

/* Bills the slices that have ended and resumes their queues. Returns whether there were any. */
bool flights_reap(struct worker *worker);

/* UINT64_MAX if none is in flight. */
uint64_t flights_youngest_age(const struct worker *worker);

/* Any thread. */
attnd_status flight_report_hang(const struct worker *worker, attnd_error *error);
