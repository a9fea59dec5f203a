/* Processes. Any thread. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

typedef int os_pid;

/* The rest is about this process. */

os_pid process_id(void);
const char *process_name(void);

/* NULL if it is not set, or if the process has privileges that whoever started it lacks. The value lasts
 * until the thread's next call. */
const char *process_variable(const char *name);

/* As pthread_atfork(). It does nothing on a system that has no fork(). */
void process_on_fork(void (*before)(void), void (*in_parent)(void), void (*in_child)(void));

/* Sets a variable that is not set yet. No other thread may be running. */
void process_default_variable(const char *name, const char *value);

/* How many handles it may have open. */
uint64_t process_handle_limit(void);

/* Asks for the tile registers of an x86 processor that has AMX. */
bool process_enable_amx(void);
