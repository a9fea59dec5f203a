#include "client/lib/fork.h"

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct list clients = {&clients, &clients};

/* This is brief, because no thread sleeps with a client's lock. */
static void before_fork(void)
{
    pthread_mutex_lock(&lock);
    list_for_each (attnd_client, client, &clients, link)
        pthread_mutex_lock(&client->lock);
}

static void in_parent(void)
{
    list_for_each (attnd_client, client, &clients, link)
        pthread_mutex_unlock(&client->lock);
    pthread_mutex_unlock(&lock);
}

/* Those are on the stacks of threads that the child lacks, and its own threads will reuse that memory. */
static void drop_synchronous(struct list *requests)
{
    list_for_each_safe (attnd_request, request, requests, link)
        if (!request->is_submitted && !request->is_abandoned)
            list_remove(&request->link);
}

static void in_child(void)
{
    list_for_each_safe (attnd_client, client, &clients, link) {
        socket_close(&client->socket);
        drop_synchronous(&client->pending);
        drop_synchronous(&client->finished);
        client->pid = 0; /* the parent's may be reused by a later descendant */
        list_remove(&client->link);
        pthread_mutex_unlock(&client->lock);
    }
    pthread_mutex_unlock(&lock);
}

/* At load, since a fork in the middle of a pthread_once() could install them twice. */
__attribute__((constructor)) static void install_handlers(void)
{
    process_on_fork(before_fork, in_parent, in_child);
}

void fork_track(attnd_client *client)
{
    pthread_mutex_lock(&lock);
    list_append(&clients, &client->link);
    pthread_mutex_unlock(&lock);
}

void fork_untrack(attnd_client *client)
{
    pthread_mutex_lock(&lock);
    list_remove(&client->link);
    pthread_mutex_unlock(&lock);
}
