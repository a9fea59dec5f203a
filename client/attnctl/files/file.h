/* An input file, read whole as one range of bytes. */
#pragma once

#include "proto/op/attnd_op.h"

struct file {
    void *bytes;
    size_t size;
    bool mapped;
};

/* Reads a pipe too. Close the zeroed `file` even on failure. */
attnd_status file_open(struct file *file, const char *path, attnd_error *error);
void file_close(struct file *file);
