/* What the system's GPU drivers say, apart from any runtime. Any thread. */
#pragma once

/* Why this process cannot use the vendor's kernel driver, with the remedy; NULL if it can. */
const char *os_amd_obstacle(void);
const char *os_nvidia_obstacle(void);
