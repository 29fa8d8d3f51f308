// A stub of NVIDIA's management library, behind the real nvidia-ml-py.
// STUB_GPUS has a letter for each GPU: p is plain, m is split into two MIG slices, e is exclusive, b is exclusive and busy,
// and k is a Kepler. NVML_STATUS makes the start fail.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { OK = 0, NOT_SUPPORTED = 3, NOT_FOUND = 6, TOO_SMALL = 7 };
static char kind(long device) { return getenv("STUB_GPUS")[device - 1]; }

int nvmlInitWithFlags(unsigned flags) { return getenv("NVML_STATUS") ? atoi(getenv("NVML_STATUS")) : OK; }
int nvmlSystemGetDriverVersion(char *version, unsigned size) { strcpy(version, "999.1"); return OK; }
int nvmlShutdown(void) { return OK; }
int nvmlDeviceGetCount_v2(unsigned *count) { *count = strlen(getenv("STUB_GPUS")); return OK; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, long *device) { *device = index + 1; return OK; }
int nvmlDeviceGetName(long device, char *name, unsigned size) { strcpy(name, kind(device) == 'k' ? "Tesla K80" : "Stand-in"); return OK; }
int nvmlDeviceGetUUID(long device, char *uuid, unsigned size) { sprintf(uuid, device < 100 ? "GPU-%ldaaa" : "MIG-%ld", device); return OK; }
int nvmlDeviceGetCudaComputeCapability(long device, int *major, int *minor) { *major = kind(device) == 'k' ? 3 : 8; *minor = 7; return OK; }
int nvmlDeviceGetMemoryInfo(long device, unsigned long long *memory) { memory[1] = device < 100 ? 16e9 : 5e9; return OK; }
int nvmlDeviceGetMigMode(long device, unsigned *now, unsigned *next) { *now = *next = 1; return kind(device) == 'm' ? OK : NOT_SUPPORTED; }
int nvmlDeviceGetMaxMigDeviceCount(long device, unsigned *count) { *count = 7; return OK; }
int nvmlDeviceGetMigDeviceHandleByIndex(long device, unsigned index, long *slice) { *slice = 100 * device + index; return index < 2 ? OK : NOT_FOUND; }
int nvmlDeviceGetComputeMode(long device, unsigned *mode) { *mode = strchr("eb", kind(device)) ? 3 : 0; return OK; }
int nvmlDeviceGetComputeRunningProcesses_v3(long device, unsigned *count, void *found) {
  *count = kind(device) == 'b';
  return *count && !found ? TOO_SMALL : OK;
}
