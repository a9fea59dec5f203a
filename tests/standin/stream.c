#include "tests/standin/stream.h"

#include <signal.h>

#include "os/clock.h"
#include "tests/standin/access.h"

#define START_DELAY_NS NS_PER_MS /* unless a caller asks how the work is going */
#define QUERY_REST_NS (500 * NS_PER_US)
#define EVENT_DISABLE_TIMING 2

/* Streams are never freed, so that events and commands can point to one that was destroyed. */
struct stream {
    bool open, hung;
    struct list commands;
    uint64_t submitted, finished; /* numbers of commands */
};

struct event {
    bool timed;
    struct stream *stream; /* NULL: never recorded */
    uint64_t number, time_ns;
};

static struct stream streams[256];
static unsigned streams_used = 1; /* the first is the default */
static uint64_t last_number;
static bool card_started, card_wanted;
static pthread_cond_t card_wakes = PTHREAD_COND_INITIALIZER, card_progressed = PTHREAD_COND_INITIALIZER;

__attribute__((constructor)) static void open_default_stream(void)
{
    streams[0].open = true;
    list_init(&streams[0].commands);
}

static void wait_at_most(pthread_cond_t *condition, uint64_t ns)
{
    struct timespec deadline = clock_timespec(clock_ns() + ns);

    pthread_cond_clockwait(condition, &call_lock, CLOCK_MONOTONIC, &deadline);
}

static struct command *stream_head(struct stream *stream)
{
    return list_first(&stream->commands, struct command, link);
}

static struct stream *card_choose(void)
{
    struct stream *newest = NULL;

    for (struct stream *stream = streams; stream < streams + streams_used; stream++) {
        struct command *head = stream_head(stream);

        if (!head || stream->hung || (head->awaited && head->awaited->finished < head->awaited_number))
            continue;
        if (!newest || head->number > stream_head(newest)->number)
            newest = stream;
    }
    return newest;
}

static void card_fault(void)
{
    if (standin.version < standin_version(7, 0))
        standin_abort("a kernel faulted, as STANDIN_FAULT asked");
    standin.lost = true;
}

static void card_step(struct stream *stream)
{
    struct command *command = stream_head(stream);

    if (command->is_kernel && standin_strikes(&standin.hang_in)) {
        stream->hung = true;
        return;
    }
    if (command->is_kernel && standin_strikes(&standin.fault_in))
        card_fault();
    if (command->is_kernel && standin_strikes(&standin.skip_in))
        command->run = NULL;
    if (command->run && !standin.lost) {
        pthread_mutex_unlock(&call_lock);
        command->run(command);
        pthread_mutex_lock(&call_lock);
    }
    if (command->is_kernel && standin_strikes(&standin.spoil_in))
        access_spoil_last_store();
    if (command->event)
        command->event->time_ns = clock_ns();
    stream->finished = command->number;
    list_remove(&command->link);
    free(command);
}

static void *card_main(void *unused)
{
    pthread_mutex_lock(&call_lock);
    for (;;) {
        while (!card_choose())
            pthread_cond_wait(&card_wakes, &call_lock);
        for (uint64_t start = clock_ns() + START_DELAY_NS; !card_wanted && clock_ns() < start;)
            wait_at_most(&card_wakes, START_DELAY_NS);
        for (struct stream *stream; (stream = card_choose());) {
            card_step(stream);
            pthread_cond_broadcast(&card_progressed);
        }
        card_wanted = false;
    }
    return unused;
}

static void card_start(void)
{
    sigset_t all, previous;
    pthread_t thread;

    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &previous);
    if (pthread_create(&thread, NULL, card_main, NULL) != 0)
        standin_abort("cannot start a thread");
    pthread_detach(thread);
    pthread_sigmask(SIG_SETMASK, &previous, NULL);
    card_started = true;
}

static void card_prod(void)
{
    card_wanted = true;
    pthread_cond_signal(&card_wakes);
}

static struct stream *stream_resolve(struct stream *stream)
{
    if (stream && (stream < streams || stream >= streams + streams_used || !stream->open))
        standin_abort("%p is not an open stream", (void *)stream);
    return stream ? stream : streams;
}

void *command_new(size_t bytes, void (*run)(struct command *command))
{
    struct command *command = calloc(1, bytes);

    if (!command)
        standin_abort("out of host memory");
    command->run = run;
    return command;
}

enum hip_error stream_submit(struct stream *stream, struct command *command)
{
    if (!stream && standin.is_capturing)
        standin_abort("work on the default stream spoils the graph that is being captured");
    stream = stream_resolve(stream);
    if (!card_started)
        card_start();
    stream->submitted = command->number = ++last_number;
    list_append(&stream->commands, &command->link);
    pthread_cond_signal(&card_wakes);
    return HIP_OK;
}

static enum hip_error stream_await(struct stream *stream, uint64_t number)
{
    while (stream->finished < number) {
        card_prod();
        pthread_cond_wait(&card_progressed, &call_lock);
    }
    return standin.lost ? HIP_ILLEGAL_ADDRESS : HIP_OK;
}

/* Rests before it says no, so that a caller who polls leaves the cores to the card. */
static enum hip_error stream_poll(struct stream *stream, uint64_t number)
{
    if (stream->finished >= number)
        return HIP_OK;
    card_prod();
    wait_at_most(&card_progressed, QUERY_REST_NS);
    return HIP_NOT_READY;
}

enum hip_error stream_drain(struct stream *stream)
{
    stream = stream_resolve(stream);
    return stream_await(stream, stream->submitted);
}

enum hip_error stream_drain_all(void)
{
    for (unsigned i = 1; i < streams_used; i++)
        stream_await(&streams[i], streams[i].submitted);
    return stream_drain(NULL);
}

/* Each new stream gets a hardware queue, up to a limit for each priority, and the process keeps them. */
static void take_hardware_queue(int priority)
{
    static unsigned taken[3];

    if (taken[priority + 1] < standin_number("GPU_MAX_HW_QUEUES", 4)) {
        taken[priority + 1]++;
        standin_say("hardware queue %u\n", taken[0] + taken[1] + taken[2]);
    }
}

HIP_CALL(hipStreamCreateWithPriority, struct stream **created, unsigned flags, int priority)
{
    CALL_BEGIN();
    struct stream *stream = streams;

    if (flags > 1 || priority < -1 || priority > 1)
        return HIP_INVALID_VALUE;
    while (stream < streams + streams_used && stream->open)
        stream++;
    if (stream == streams + ARRAY_SIZE(streams))
        return HIP_OUT_OF_MEMORY;
    if (stream == streams + streams_used)
        list_init(&streams[streams_used++].commands);
    take_hardware_queue(priority);
    stream->open = true;
    standin.objects++;
    *created = stream;
    return HIP_OK;
}

HIP_CALL(hipStreamDestroy, struct stream *stream)
{
    CALL_BEGIN();
    if (!stream)
        return HIP_INVALID_HANDLE;
    stream_drain(stream);
    stream->open = false;
    standin.objects--;
    return HIP_OK;
}

HIP_CALL(hipStreamQuery, struct stream *stream)
{
    CALL_BEGIN();
    if (standin.is_capturing && standin.version < standin_version(6, 1))
        return call_fail(HIP_CAPTURE_UNSUPPORTED);
    stream = stream_resolve(stream);
    return stream_poll(stream, stream->submitted);
}

HIP_CALL(hipStreamIsCapturing, struct stream *stream, int *status)
{
    CALL_BEGIN();
    *status = 0;
    return !stream && standin.is_capturing ? call_fail(HIP_CAPTURE_IMPLICIT) : HIP_OK;
}

HIP_CALL(hipStreamSynchronize, struct stream *stream)
{
    CALL_BEGIN();
    return stream_drain(stream);
}

HIP_CALL(hipStreamWaitEvent, struct stream *stream, struct event *event, unsigned flags)
{
    CALL_BEGIN();
    if (flags != 0)
        return HIP_INVALID_VALUE;
    struct command *command = command_new(sizeof(*command), NULL);
    command->awaited = event->stream;
    command->awaited_number = event->number;
    return stream_submit(stream, command);
}

HIP_CALL(hipEventCreateWithFlags, struct event **event, unsigned flags)
{
    CALL_BEGIN();
    *event = calloc(1, sizeof(**event));
    if (!*event)
        return HIP_OUT_OF_MEMORY;
    (*event)->timed = !(flags & EVENT_DISABLE_TIMING);
    standin.objects++;
    return HIP_OK;
}

static void event_forget(struct event *event)
{
    if (!event->stream)
        return;
    list_for_each (struct command, command, &event->stream->commands, link)
        if (command->event == event)
            command->event = NULL;
}

HIP_CALL(hipEventDestroy, struct event *event)
{
    CALL_BEGIN();
    event_forget(event);
    free(event);
    standin.objects--;
    return HIP_OK;
}

HIP_CALL(hipEventRecord, struct event *event, struct stream *stream)
{
    CALL_BEGIN();
    struct command *command = command_new(sizeof(*command), NULL);

    event_forget(event);
    command->event = event;
    stream_submit(stream, command);
    event->stream = stream_resolve(stream);
    event->number = event->stream->submitted;
    return HIP_OK;
}

HIP_CALL(hipEventQuery, struct event *event)
{
    CALL_BEGIN();
    return event->stream ? stream_poll(event->stream, event->number) : HIP_OK;
}

HIP_CALL(hipEventElapsedTime, float *ms, struct event *start, struct event *stop)
{
    CALL_BEGIN();
    if (!start->timed || !stop->timed || !start->stream || !stop->stream)
        return HIP_INVALID_HANDLE;
    if (start->stream->finished < start->number || stop->stream->finished < stop->number)
        return HIP_NOT_READY;
    *ms = (float)(int64_t)(stop->time_ns - start->time_ns) / NS_PER_MS;
    return HIP_OK;
}
