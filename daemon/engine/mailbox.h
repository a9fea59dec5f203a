/* A mailbox carries tasks from any thread to the one thread that owns it. */
#pragma once

#include <pthread.h>
#include <stdatomic.h>
#include <stdint.h>

#include "base/list.h"

struct mailbox {
    pthread_mutex_t lock;
    pthread_cond_t posted;
    struct list tasks;
    atomic_bool has_mail; /* lets a busy owner look without taking the lock */

    /* For an owner that sleeps elsewhere than in mailbox_wait(): called after each post. May be NULL. */
    void (*notify)(void *context);
    void *context;
};

void mailbox_init(struct mailbox *mailbox);
void mailbox_destroy(struct mailbox *mailbox);

/* Moves a list of tasks in. With NULL it only wakes the owner. */
void mailbox_post_all(struct mailbox *mailbox, struct list *tasks);
void mailbox_post(struct mailbox *mailbox, struct list *link);

/* Moves what has come to the end of `tasks`. False if nothing was posted since the last call. */
bool mailbox_take(struct mailbox *mailbox, struct list *tasks);

/* Sleeps until something is posted, or until that time by clock_ns(). */
void mailbox_wait(struct mailbox *mailbox, uint64_t until_ns);
