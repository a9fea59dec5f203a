#include "daemon/engine/mailbox.h"

#include "os/thread.h"

void mailbox_init(struct mailbox *mailbox)
{
    pthread_mutex_init(&mailbox->lock, NULL);
    condition_init(&mailbox->posted);
    list_init(&mailbox->tasks);
    mailbox->notify = NULL;
    atomic_init(&mailbox->has_mail, false);
}

void mailbox_destroy(struct mailbox *mailbox)
{
    pthread_cond_destroy(&mailbox->posted);
    pthread_mutex_destroy(&mailbox->lock);
}

void mailbox_post_all(struct mailbox *mailbox, struct list *tasks)
{
    pthread_mutex_lock(&mailbox->lock);
    if (tasks)
        list_splice(&mailbox->tasks, tasks);
    atomic_store(&mailbox->has_mail, true);
    pthread_mutex_unlock(&mailbox->lock);
    pthread_cond_signal(&mailbox->posted);
    if (mailbox->notify)
        mailbox->notify(mailbox->context);
}

void mailbox_post(struct mailbox *mailbox, struct list *link)
{
    struct list tasks;

    list_init(&tasks);
    list_append(&tasks, link);
    mailbox_post_all(mailbox, &tasks);
}

bool mailbox_take(struct mailbox *mailbox, struct list *tasks)
{
    if (!atomic_load(&mailbox->has_mail))
        return false;
    pthread_mutex_lock(&mailbox->lock);
    list_splice(tasks, &mailbox->tasks);
    atomic_store(&mailbox->has_mail, false);
    pthread_mutex_unlock(&mailbox->lock);
    return true;
}

void mailbox_wait(struct mailbox *mailbox, uint64_t until_ns)
{
    pthread_mutex_lock(&mailbox->lock);
    while (!atomic_load(&mailbox->has_mail) && condition_wait(&mailbox->posted, &mailbox->lock, until_ns))
        continue;
    pthread_mutex_unlock(&mailbox->lock);
}
