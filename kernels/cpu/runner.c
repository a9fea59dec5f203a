#include "kernels/cpu/runner.h"

#include <stdlib.h>

#include "base/cleanup.h"
#include "os/clock.h"
#include "os/thread.h"
#include "proto/op/error.h"

/* A run this short is not worth pausing, nor reading the clock for. */
#define PAUSE_FROM_NS (200 * NS_PER_US)

/* The unit that a thread is working on. Its memory is used again for the next. */
struct cpu_unit {
    struct list link;
    unsigned thread;     /* whose cache holds it */
    int64_t step, steps; /* equal between units */
    _Alignas(64) char state[];
};

/* One call of the team: the current pass of each run. */
struct round {
    struct cpu_run *const *runs;
    unsigned count;
    uint64_t deadline;
    struct cpu_unit **units;
    size_t state_bytes;
};

attnd_status cpu_runner_init(struct cpu_runner *runner, unsigned threads, attnd_error *error)
{
    runner->threads = threads ? threads : thread_available_cores();
    runner->team = team_new(runner->threads);
    runner->units = (struct cpu_unit **)calloc(runner->threads, sizeof(struct cpu_unit *));
    scratch_pool_init(&runner->scratch);
    if (runner->team && runner->units)
        return ATTND_OK;
    cpu_runner_deinit(runner);
    return error_no_memory(error);
}

void cpu_runner_deinit(struct cpu_runner *runner)
{
    scratch_pool_trim(&runner->scratch);
    team_free(runner->team);
    free((void *)runner->units);
}

void cpu_run_init(struct cpu_run *run)
{
    run->pass = 0;
    atomic_init(&run->next_unit, 0);
    list_init(&run->paused);
}

void cpu_run_deinit(struct cpu_run *run, struct cpu_runner *runner)
{
    list_for_each_safe (struct cpu_unit, unit, &run->paused, link)
        scratch_return(&runner->scratch, unit);
    if (run->plan.tiling.scratch)
        scratch_return(&runner->scratch, run->plan.tiling.scratch);
}

static bool run_may_pause(const struct cpu_run *run)
{
    return run->plan.cost_ns >= PAUSE_FROM_NS;
}

size_t cpu_run_scratch_bytes(const struct cpu_run *run, const struct cpu_runner *runner)
{
    int64_t units = 0;

    for (unsigned i = 0; run_may_pause(run) && i < run->plan.pass_count; i++)
        units = MAX(units, run->plan.passes[i].units);
    return run->plan.scratch_bytes + (size_t)MIN(units, runner->threads) * run->plan.state_bytes;
}

static bool deadline_has_passed(uint64_t deadline)
{
    return deadline != CLOCK_NEVER && clock_ns() >= deadline;
}

/* Takes one step, of a new unit if the last is done. False if no unit is left. */
static bool unit_advance(struct cpu_unit *unit, struct cpu_run *run)
{
    const struct cpu_planned_pass *planned = &run->plan.passes[run->pass];
    const struct cpu_pass *pass = &run->plan.kernels->passes[planned->kind];

    if (unit->step == unit->steps) {
        int64_t number = atomic_fetch_add_explicit(&run->next_unit, 1, memory_order_relaxed);

        if (number >= planned->units)
            return false;
        unit->step = 0;
        unit->steps = pass->begin(&run->plan.tiling, unit->state, number);
    }
    if (unit->step < unit->steps)
        pass->step(unit->state, unit->step++);
    if (unit->step == unit->steps && pass->end)
        pass->end(unit->state);
    return true;
}

static void round_work(void *context, unsigned thread)
{
    const struct round *round = context;

    for (unsigned i = 0; i < round->count; i++) {
        struct cpu_run *run = round->runs[i];

        if (cpu_run_is_done(run))
            continue;
        unsigned entered = run->plan.kernels->enter();
        while (unit_advance(round->units[thread], run) && !deadline_has_passed(round->deadline))
            continue;
        run->plan.kernels->leave(entered);
    }
}

/* The whole team, or the owner alone if the round is short, or 0 if all is done. */
static unsigned round_threads(const struct round *round, unsigned team)
{
    uint64_t core_ns = 0;
    int64_t units = 0;

    for (unsigned i = 0; i < round->count; i++) {
        const struct cpu_run *run = round->runs[i];

        if (!cpu_run_is_done(run)) {
            core_ns += MIN(run->plan.passes[run->pass].core_ns, CPU_PARALLEL_NS);
            units += MIN(run->plan.passes[run->pass].units, 2);
        }
    }
    return units > 1 && core_ns >= CPU_PARALLEL_NS ? team : units > 0;
}

/* Only a lone run is ever paused, so any unfinished unit is the first run's. */
static void round_return_units(const struct round *round, struct scratch_pool *scratch, unsigned threads)
{
    while (threads-- > 0) {
        struct cpu_unit *unit = TAKE(round->units[threads]);

        if (!unit)
            continue;
        unit->thread = threads;
        if (unit->step < unit->steps)
            list_append(&round->runs[0]->paused, &unit->link);
        else
            scratch_return(scratch, unit);
    }
}

/* Each goes back to its thread, but the owner gets one in any case: no other thread is sure to come. */
static void round_resume_units(const struct round *round)
{
    unsigned last = 0;

    list_for_each (struct cpu_unit, unit, &round->runs[0]->paused, link) {
        round->units[unit->thread] = unit;
        last = MAX(last, unit->thread);
    }
    list_init(&round->runs[0]->paused);
    if (!round->units[0] && last > 0)
        round->units[0] = TAKE(round->units[last]);
}

static attnd_status round_take_units(const struct round *round, struct scratch_pool *scratch,
                                     unsigned threads, attnd_error *error)
{
    round_resume_units(round);
    for (unsigned i = 0; i < threads; i++) {
        if (round->units[i])
            continue;
        round->units[i] = scratch_take(scratch, sizeof(struct cpu_unit) + round->state_bytes);
        if (!round->units[i]) {
            round_return_units(round, scratch, threads);
            return error_no_memory(error);
        }
        round->units[i]->step = round->units[i]->steps = 0;
    }
    return ATTND_OK;
}

static void run_end_round(struct cpu_run *run)
{
    if (cpu_run_is_done(run) || !list_is_empty(&run->paused) ||
        atomic_load_explicit(&run->next_unit, memory_order_relaxed) < run->plan.passes[run->pass].units)
        return;
    run->pass++;
    atomic_store_explicit(&run->next_unit, 0, memory_order_relaxed);
}

static attnd_status run_take_scratch(struct cpu_run *run, struct scratch_pool *scratch, attnd_error *error)
{
    struct cpu_tiling *tiling = &run->plan.tiling;

    if (run->plan.scratch_bytes == 0 || tiling->scratch)
        return ATTND_OK;
    tiling->scratch = scratch_take(scratch, run->plan.scratch_bytes);
    return tiling->scratch ? ATTND_OK : error_no_memory(error);
}

attnd_status cpu_runner_run(struct cpu_runner *runner, struct cpu_run *const *runs, unsigned count,
                            uint64_t deadline, attnd_error *error)
{
    struct round round = {.runs = runs, .count = count, .deadline = CLOCK_NEVER, .units = runner->units};

    if (count == 1 && run_may_pause(runs[0]))
        round.deadline = deadline;
    for (unsigned i = 0; i < count; i++) {
        TRY(run_take_scratch(runs[i], &runner->scratch, error));
        round.state_bytes = MAX(round.state_bytes, runs[i]->plan.state_bytes);
    }
    for (unsigned threads; (threads = round_threads(&round, runner->threads)) > 0;) {
        TRY(round_take_units(&round, &runner->scratch, threads, error));
        if (threads > 1)
            team_run(runner->team, round_work, &round);
        else
            round_work(&round, 0);
        round_return_units(&round, &runner->scratch, threads);
        for (unsigned i = 0; i < count; i++)
            run_end_round(runs[i]);
        if (deadline_has_passed(round.deadline))
            break;
    }
    return ATTND_OK;
}
