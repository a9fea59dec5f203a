#include "daemon/server/user.h"

#include <stdio.h>
#include <string.h>

#include "base/cleanup.h"
#include "os/user.h"
#include "proto/op/error.h"

void report_reserve_init(struct account *reserve, struct account *total)
{
    const uint64_t connections = total ? 8 : 64;

    account_init(reserve, OS_NO_USER, total);
    counter_set(&reserve->limits[RESOURCE_CONNECTIONS], connections);
    counter_set(&reserve->limits[RESOURCE_HANDLES], connections * 4);
    counter_set(&reserve->limits[RESOURCE_HOST_BYTES], connections * 8 * MIB);
}

struct user *user_new(struct engine *engine, struct account *report_reserve, os_user uid,
                      const struct policy *policy)
{
    AUTO_FREE struct user *user = calloc(1, sizeof *user);

    if (!user)
        return NULL;
    user->account = engine_account(engine, uid);
    if (!user->account)
        return NULL;
    user->closer = closer_new(user->account, RESOURCE_FDS);
    user->socket_closer = closer_new(user->account, RESOURCE_CONNECTIONS);
    if (!user->closer || !user->socket_closer) {
        user_free(TAKE(user));
        return NULL;
    }
    report_reserve_init(&user->report_reserve, report_reserve);
    list_init(&user->publications);
    user_apply_policy(user, policy);
    return TAKE(user);
}

bool user_free(struct user *user)
{
    bool is_free = closer_free(user->closer);

    is_free &= closer_free(user->socket_closer);
    free(user);
    return is_free;
}

bool user_is_idle(const struct user *user)
{
    for (unsigned slot = 0; slot < RESOURCE_SLOTS; slot++)
        if (counter_get(&user->account->used[slot]) > 0 || counter_get(&user->report_reserve.used[slot]) > 0)
            return false;
    return true;
}

void user_reassign(struct user *user, os_user uid, const struct policy *policy)
{
    user->account->uid = uid;
    for (unsigned device = 0; device < LIMIT_DEVICES; device++)
        user->account->shares[device].usage = (struct usage){0};
    user_apply_policy(user, policy);
}

void user_apply_policy(struct user *user, const struct policy *policy)
{
    struct account *account = user->account;
    os_user uid = account->uid;

    for (unsigned slot = 0; slot < RESOURCE_SLOTS; slot++)
        counter_set(&account->limits[slot], policy_get(policy, uid, MIN(slot, RESOURCE_DEVICE_BYTES)));
    user->sees_all = os_user_is_privileged(uid);
    counter_set(&account->weight, policy_get(policy, uid, SETTING_WEIGHT));
    atomic_store(&account->is_trusted, user->sees_all || policy_get(policy, uid, SETTING_TRUSTED));
    user->may_be_interactive = policy_get(policy, uid, SETTING_INTERACTIVE);
}

struct sequence *user_find_published(const struct user *user, const char *name)
{
    list_for_each (struct publication, publication, &user->publications, link)
        if (strcmp(publication->name, name) == 0)
            return publication->snapshot;
    return NULL;
}

attnd_status user_publish(struct user *user, const char *name, struct handle *publisher,
                          struct sequence *snapshot, attnd_error *error)
{
    if (user_find_published(user, name))
        return error_set(error, ATTND_EXISTS, "name: \"%s\" is taken until its sequence is freed", name);

    struct publication *publication = malloc(sizeof *publication);
    if (!publication)
        return error_no_memory(error);
    publication->next = publisher->publications;
    publisher->publications = publication;
    publication->snapshot = snapshot;
    snprintf(publication->name, sizeof publication->name, "%s", name);
    object_ref(&snapshot->object);
    list_append(&user->publications, &publication->link);
    return ATTND_OK;
}

void user_withdraw(struct handle *publisher)
{
    for (struct publication *publication; (publication = publisher->publications);) {
        publisher->publications = publication->next;
        list_remove(&publication->link);
        object_unref(&publication->snapshot->object);
        free(publication);
    }
}
