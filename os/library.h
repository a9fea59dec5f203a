/* Shared libraries that are opened at run time, and never closed. Any thread. */
#pragma once

struct library;

/* `name` is a path, or a file name for the system to search for: on Windows, in System32 alone. NULL on
 * failure. */
struct library *library_open(const char *name);

/* Opens the file `name` in the folder that holds `path`. */
struct library *library_open_beside(const char *path, const char *name);

/* Why this thread's last library_open() failed. */
const char *library_failure(void);

/* A library that is in this process already, or NULL. It is the one that gives the program `symbol`, or else
 * one whose file has the stem of `name`, with any version or hash after it, as in a Python wheel. */
struct library *library_find_loaded(const char *symbol, const char *name);

/* NULL if there is none. */
void *library_symbol(struct library *library, const char *symbol);
