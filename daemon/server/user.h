/* A user is everything that one uid's connections have in common. It belongs to the main thread, and lasts as
 * long as the server, though it may be reassigned to another uid. */
#pragma once

#include "daemon/engine/engine.h"
#include "daemon/engine/sequence.h"
#include "daemon/server/closer.h"
#include "daemon/server/handles.h"
#include "daemon/server/policy.h"

struct user {
    struct list link;
    struct account *account;
    struct account report_reserve; /* a little beyond its quotas, so that it can always read reports */
    struct closer *closer;         /* of the descriptors that it sends */
    struct closer *socket_closer;  /* of its connections, which no file system can hold up */
    bool may_be_interactive;
    bool sees_all; /* other users' clients, in reports */
    struct list publications;
};

/* A sequence as it was when it was published. */
struct publication {
    struct list link;
    struct publication *next; /* of the same handle */
    struct sequence *snapshot;
    char name[LIMIT_NAME_BYTES + 1];
};

/* Gives an account the limits of the reserve for reports: one user's, or with no `total`, everyone's. */
void report_reserve_init(struct account *reserve, struct account *total);

/* NULL without memory. */
struct user *user_new(struct engine *engine, struct account *report_reserve, os_user uid,
                      const struct policy *policy);

/* False if a closer is stuck, and still uses the account. */
bool user_free(struct user *user);

/* Whether nothing is charged to it, not even a connection. */
bool user_is_idle(const struct user *user);

/* Gives an idle user's place to another uid. A worker may still look at the account, so that cannot be freed.
 */
void user_reassign(struct user *user, os_user uid, const struct policy *policy);

void user_apply_policy(struct user *user, const struct policy *policy);

/* NULL if there is no such name. */
struct sequence *user_find_published(const struct user *user, const char *name);

/* Takes a reference to `snapshot`. */
attnd_status user_publish(struct user *user, const char *name, struct handle *publisher,
                          struct sequence *snapshot, attnd_error *error);

/* Ends every name that was published from this handle. */
void user_withdraw(struct handle *publisher);
