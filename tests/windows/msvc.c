/* Built for Microsoft's ABI with no GNU extension and no C runtime, and linked with the wheel's import
 * libraries. It exits with 0 if both DLLs answer. */
#include <attnd.h>
#include <attnd_direct.h>

int start(void);

int start(void)
{
    return attnd_dtype_size(ATTND_FP32) != 4 || *attnd_version() != *attnd_direct_version();
}
