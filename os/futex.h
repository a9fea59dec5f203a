/* Sleeping until a word in memory changes. A sleep may end early, so the caller reads the word again. */
#pragma once

#include <stdint.h>

/* Between the threads of this process. */
void futex_wait(_Atomic uint32_t *word, uint32_t stale);
void futex_wake_all(_Atomic uint32_t *word);

/* Between processes, for a word in shared memory. `sleeper`, which is there too, is not 0 while one thread
 * sleeps, so that waking costs nothing otherwise. */
void futex_wait_shared(_Atomic uint32_t *word, uint32_t stale, _Atomic uint32_t *sleeper,
                       uint64_t timeout_ns);
void futex_wake_shared(_Atomic uint32_t *word, const _Atomic uint32_t *sleeper);
