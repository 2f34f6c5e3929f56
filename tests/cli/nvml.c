/* A stand-in for NVIDIA's libnvidia-ml.so.1, with two GPUs: number 0 at 11% and 1 GiB, number 1 at 22% and 2 GiB. */
#include <stdio.h>
#include <string.h>

enum { SUCCESS = 0, NOT_FOUND = 6 };
typedef unsigned *Device;
static unsigned devices[] = {0, 1};

int nvmlInitWithFlags(unsigned flags) { return SUCCESS; }
int nvmlShutdown(void) { return SUCCESS; }
int nvmlDeviceGetCount_v2(unsigned *count) { *count = 2; return SUCCESS; }
int nvmlDeviceGetIndex(Device device, unsigned *index) { *index = *device; return SUCCESS; }
int nvmlDeviceGetName(Device device, char *name, unsigned size) { snprintf(name, size, "NVIDIA Stand-in"); return SUCCESS; }

int nvmlDeviceGetHandleByIndex_v2(unsigned index, Device *device) {
    if (index > 1) return NOT_FOUND;
    *device = &devices[index];
    return SUCCESS;
}

int nvmlDeviceGetHandleByUUID(const char *uuid, Device *device) {
    return nvmlDeviceGetHandleByIndex_v2(strcmp(uuid, "GPU-second") ? 2 : 1, device);
}

int nvmlDeviceGetUtilizationRates(Device device, unsigned rates[2]) {
    rates[0] = 11 * (*device + 1), rates[1] = 99;
    return SUCCESS;
}

int nvmlDeviceGetMemoryInfo(Device device, unsigned long long bytes[3]) {
    bytes[0] = 80ULL << 30, bytes[2] = (*device + 1ULL) << 30, bytes[1] = bytes[0] - bytes[2];
    return SUCCESS;
}
