/* libattnd against a daemon that answers with the input: one packet for each that it gets, until they run out
 * and it hangs up. Two bytes that msgpack never uses part the packets. */
#include <fcntl.h>
#include <pthread.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include "client/attnd.h"
#include "proto/op/limit.h"
#include "tests/fuzz/fuzz.h"
#include "tests/fuzz/place.h"

#define SEPARATOR "\xc1\xc1"

static struct listener *listener;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static const uint8_t *script, *script_end;

static bool send_next(int fd)
{
    pthread_mutex_lock(&lock);

    bool has_more = script < script_end;
    if (has_more) {
        const uint8_t *end = memmem(script, (size_t)(script_end - script), SEPARATOR, strlen(SEPARATOR));

        send(fd, script, (size_t)((end ? end : script_end) - script), MSG_NOSIGNAL);
        script = end ? end + strlen(SEPARATOR) : script_end;
    }
    pthread_mutex_unlock(&lock);
    return has_more;
}

static void *answer(void *context)
{
    static char request[LIMIT_PACKET_BYTES];

    for (int fd; (fd = accept4(listener->fd, NULL, NULL, SOCK_CLOEXEC)) >= 0; close(fd))
        while (recv(fd, request, sizeof request, 0) > 0 && send_next(fd))
            continue;
    return context;
}

static void set_script(const uint8_t *start, const uint8_t *end)
{
    pthread_mutex_lock(&lock);
    script = start;
    script_end = end;
    pthread_mutex_unlock(&lock);
}

int LLVMFuzzerInitialize(int *argc, char ***argv) // NOLINT(readability-non-const-parameter): libFuzzer's
{
    pthread_t thread;

    (void)argc, (void)argv;
    listener = place_listen();
    REQUIRE(fcntl(listener->fd, F_SETFL, 0) == 0 && pthread_create(&thread, NULL, answer, NULL) == 0);
    return 0;
}

static void read_greeting(attnd_client *client)
{
    attnd_device device = {.size = sizeof device};
    uint64_t limit;

    for (uint32_t index = 0; attnd_get_device(client, index, &device, NULL) == ATTND_OK; index++)
        REQUIRE(strlen(device.name) < sizeof device.name && strlen(device.model) < sizeof device.model);
    attnd_get_limit(client, "head_dim", &limit, NULL);
    attnd_has_feature(client, "backward");
}

/* seeds.py answers these calls, in this order. What is left over is for attnd_disconnect() to free. */
static void make_calls(attnd_client *client, attnd_error *error)
{
    attnd_sequence_shape shape = {sizeof shape, ATTND_BF16, 1, 1, 8, 0};
    attnd_tensor tensor = attnd_tensor_dense(ATTND_BF16, 1, (int64_t[]){8});
    attnd_op copy = {.size = sizeof copy, .kind = ATTND_COPY, .src = &tensor, .dst = &tensor};
    attnd_result result = {.size = sizeof result};
    attnd_request *first, *second;
    attnd_queue *queue = NULL;
    attnd_sequence *sequence;
    int64_t length;

    attnd_queue_new(client, NULL, ATTND_BULK, &queue, error);
    if (attnd_sequence_new(client, queue, &shape, &sequence, error) == ATTND_OK)
        attnd_sequence_length(sequence, 0, &length, error);
    attnd_tensor_alloc(client, &tensor, error);
    if (attnd_submit(client, &copy, &first, error) == ATTND_OK &&
        attnd_submit(client, &copy, &second, error) == ATTND_OK)
        attnd_wait(second, -1, &result, error);
    attnd_queue_free(queue);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    attnd_options options = {.size = sizeof options, .socket = listener->address.path};
    attnd_error error = ATTND_ERROR_INIT;
    attnd_client *client;

    set_script(data, data + size);
    if (attnd_connect(&options, &client, &error) == ATTND_OK) {
        make_calls(client, &error);
        read_greeting(client);
        attnd_disconnect(client);
    }
    set_script(NULL, NULL);
    REQUIRE(attnd_status_name(error.status) && strlen(error.message) < sizeof error.message);
    return 0;
}
