/* JSON as a way to write msgpack by hand. */
#pragma once

#include <jansson.h>

#include "proto/wire/wire.h"

void json_put(struct wire_writer *writer, json_t *value);
