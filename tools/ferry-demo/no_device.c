/* no_device.c: stands in for device.c in a build without CUDA. */
#include "tools/ferry-demo/demo.h"

const char *device_absence(void)
{
    return "this build was made without the CUDA toolkit";
}

char *device_memory(uint64_t bytes)
{
    (void)bytes;
    die("%s", device_absence());
}

char *device_pinned_memory(uint64_t bytes)
{
    return device_memory(bytes);
}

void device_copy(void *to, const void *from, uint64_t bytes)
{
    (void)to, (void)from, (void)bytes;
    die("%s", device_absence());
}
