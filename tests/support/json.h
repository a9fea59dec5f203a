/* JSON as a way to write msgpack by hand. */
#pragma once

#include <jansson.h>

#include "proto/wire/wire.h"

/* A string that starts with this is written as binary, without it. */
#define JSON_BINARY_MARK '#'

void json_put(struct wire_writer *writer, json_t *value);
