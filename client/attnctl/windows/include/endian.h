/* What attnctl uses of <endian.h>. Windows runs only little-endian. */
#pragma once

#define le64toh(value) (value)
#define htole64(value) (value)
