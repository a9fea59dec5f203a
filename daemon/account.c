#include "daemon/account.h"

#include <inttypes.h>
#include <stdio.h>

#include "proto/op/error.h"

const char *const resource_names[RESOURCE_COUNT] = {
    "connections", "fds", "handles", "requests", "host_bytes", "pinned_bytes", "device_bytes",
};

void account_init(struct account *account, os_user uid, struct account *total)
{
    *account = (struct account){.uid = uid, .total = total, .weight = WEIGHT_DEFAULT};
    list_init(&account->link);
    for (unsigned slot = 0; slot < RESOURCE_SLOTS; slot++)
        counter_set(&account->limits[slot], UINT64_MAX);
    for (unsigned device = 0; device < LIMIT_DEVICES; device++) {
        list_init(&account->shares[device].link);
        list_init(&account->shares[device].pools);
    }
}

static attnd_status account_refuse(const struct account *account, unsigned slot, uint64_t amount,
                                   attnd_error *error)
{
    const char *name = resource_names[MIN(slot, RESOURCE_DEVICE_BYTES)];
    char flag[32];

    snprintf(flag, sizeof flag, "--%s-%s", account->total ? "user" : "total", name);
    for (char *c = flag; *c; c++)
        if (*c == '_')
            *c = '-';
    return error_set(error, ATTND_QUOTA,
                     "%s: %s %" PRIu64 ", so %" PRIu64 " more would pass the limit of %" PRIu64
                     "; attnd's %s raises it",
                     name, account->total ? "this user holds" : "all users together hold",
                     counter_get(&account->used[slot]), amount, counter_get(&account->limits[slot]), flag);
}

static bool account_fits(const struct account *account, unsigned slot, uint64_t used, uint64_t amount)
{
    uint64_t limit = counter_get(&account->limits[slot]);

    return used <= limit && amount <= limit - used;
}

attnd_status account_has_capacity(const struct account *account, unsigned slot, uint64_t amount,
                                  attnd_error *error)
{
    for (; account; account = account->total)
        if (!account_fits(account, slot, counter_get(&account->used[slot]), amount))
            return account_refuse(account, slot, amount, error);
    return ATTND_OK;
}

uint64_t account_limit(const struct account *account, unsigned slot)
{
    const uint64_t own = counter_get(&account->limits[slot]),
                   total = counter_get(&account->total->limits[slot]);

    return MIN(own, total);
}

bool account_stays_half_free(const struct account *account, unsigned slot, uint64_t amount)
{
    for (; account; account = account->total)
        if (counter_get(&account->used[slot]) + amount > counter_get(&account->limits[slot]) / 2)
            return false;
    return true;
}

/* Never overshoots, even for a moment, which would get another thread's valid request refused. */
static attnd_status account_take(struct account *account, unsigned slot, uint64_t amount, attnd_error *error)
{
    uint64_t used = counter_get(&account->used[slot]);

    do {
        if (!account_fits(account, slot, used, amount))
            return account_refuse(account, slot, amount, error);
    } while (!atomic_compare_exchange_weak(&account->used[slot], &used, used + amount));
    return ATTND_OK;
}

attnd_status charge_add(struct charge *charge, struct account *account, unsigned slot, uint64_t amount,
                        attnd_error *error)
{
    if (amount == 0)
        return ATTND_OK;
    TRY(account_take(account, slot, amount, error));

    attnd_status status = account_take(account->total, slot, amount, error);
    if (status == ATTND_OK)
        *charge = (struct charge){account, slot, charge->amount + amount};
    else
        atomic_fetch_sub(&account->used[slot], amount);
    return status;
}

void charge_force(struct charge *charge, struct account *account, unsigned slot, uint64_t amount)
{
    atomic_fetch_add(&account->used[slot], amount);
    atomic_fetch_add(&account->total->used[slot], amount);
    *charge = (struct charge){account, slot, charge->amount + amount};
}

void charge_repay(struct charge *charge)
{
    if (charge->amount == 0)
        return;
    atomic_fetch_sub(&charge->account->used[charge->slot], charge->amount);
    atomic_fetch_sub(&charge->account->total->used[charge->slot], charge->amount);
    charge->amount = 0;
}
