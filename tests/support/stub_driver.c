/* Stands in for libcuda.so.1, libnvidia-ml.so.1 and libnccl.so.2. It reports two GPUs, and appends the id of each
   process that starts the driver to the file named by STUB_DRIVER_LOG. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static int started;

int cuInit(unsigned flags) {
    FILE *log = fopen(getenv("STUB_DRIVER_LOG"), "a");
    fprintf(log, "%d\n", getpid());
    fclose(log);
    started = 1;
    return 0;
}

int cuDeviceGetCount(int *count) {
    *count = 2;
    return started ? 0 : 3; /* CUDA_ERROR_NOT_INITIALIZED */
}

int cuDriverGetVersion(int *version) {
    *version = 99000;
    return 0;
}

/* The CUDA runtime finds the driver's functions through this one. */
int cuGetProcAddress_v2(const char *name, void **function, int version, unsigned long flags, int *status) {
    *function = !strcmp(name, "cuInit")               ? (void *)cuInit
                : !strcmp(name, "cuDriverGetVersion") ? (void *)cuDriverGetVersion
                : !strcmp(name, "cuGetProcAddress")   ? (void *)cuGetProcAddress_v2
                                                      : NULL;
    if (status) *status = !*function;
    return 0;
}

int nvmlInit_v2(void) { return getenv("STUB_NVML_FAILS") ? 9 : 0; }

int nvmlInit(void) { return nvmlInit_v2(); }

int nvmlDeviceGetCount_v2(int *count) {
    *count = 2;
    return 0;
}


int nvmlInitWithFlags(unsigned flags) { return nvmlInit_v2(); }

static int tell(const char *variable, const char *otherwise, char *text, unsigned size) {
    snprintf(text, size, "%s", getenv(variable) ? getenv(variable) : otherwise);
    return 0;
}

int nvmlSystemGetDriverVersion(char *text, unsigned size) { return tell("STUB_DRIVER_VERSION", "580.1", text, size); }

static char handles[8];

int nvmlDeviceGetHandleByIndex_v2(unsigned index, void **handle) {
    *handle = handles + index;
    return 0;
}

/* A UUID begins with STUB_UUID, which is eight hexadecimal digits, and ends with NVML's index. */
static const char *stem(void) { return getenv("STUB_UUID") ? getenv("STUB_UUID") : "00000000"; }

int nvmlDeviceGetUUID(char *handle, char *text, unsigned size) {
    snprintf(text, size, "GPU-%s-0000-0000-0000-00000000000%d", stem(), (int)(handle - handles));
    return 0;
}

int nvmlDeviceGetHandleByUUID(const char *uuid, void **handle) {
    return nvmlDeviceGetHandleByIndex_v2(uuid[strlen(uuid) - 1] - '0', handle);
}

/* With STUB_FASTER_GPU, NVML's second GPU has that name, and is CUDA's first. */
int cuDeviceGet(int *device, int index) {
    *device = getenv("STUB_FASTER_GPU") ? 1 - index : index;
    return 0;
}

int cuDeviceGetUuid(unsigned char *uuid, int device) {
    memset(uuid, 0, 16);
    sscanf(stem(), "%2hhx%2hhx%2hhx%2hhx", uuid, uuid + 1, uuid + 2, uuid + 3);
    uuid[15] = device;
    return 0;
}

int nvmlSystemGetCudaDriverVersion(int *version) {
    *version = getenv("STUB_CUDA_VERSION") ? atoi(getenv("STUB_CUDA_VERSION")) : 13000;
    return 0;
}

int ncclGetVersion(int *version) {
    *version = atoi(getenv("STUB_NCCL_VERSION"));
    return 0;
}

struct process {
    unsigned pid;
    unsigned long long memory;
    unsigned instance, compute_instance;
};

/* The number in the file of the folder STUB_PROCESSES that is named by a GPU's index and a suffix, or 0. */
static unsigned number_in(char *handle, const char *suffix) {
    char path[4096];
    unsigned number = 0;
    const char *folder = getenv("STUB_PROCESSES") ? getenv("STUB_PROCESSES") : "";
    snprintf(path, sizeof path, "%s/%d%s", folder, (int)(handle - handles), suffix);
    FILE *file = fopen(path, "r");
    if (file && fscanf(file, "%u", &number) != 1) number = 0;
    if (file) fclose(file);
    return number;
}

static int list(unsigned pid, unsigned *count, struct process *found) {
    *count = pid != 0;
    if (*count && !found) return 7; /* NVML_ERROR_INSUFFICIENT_SIZE */
    if (*count) *found = (struct process){pid, 2ULL << 30, 0, 0};
    return 0;
}

/* The file `0` has the id of a process that computes with 2 GiB of GPU 0, and `0.desktop` that of one that draws. */
int nvmlDeviceGetComputeRunningProcesses_v3(char *handle, unsigned *count, struct process *found) {
    return list(number_in(handle, ""), count, found);
}

int nvmlDeviceGetGraphicsRunningProcesses_v3(char *handle, unsigned *count, struct process *found) {
    return list(number_in(handle, ".desktop"), count, found);
}

struct memory {
    unsigned version;
    unsigned long long total, reserved, free, used;
};

/* `0.unlisted` has the MiB that another container holds. */
int nvmlDeviceGetMemoryInfo_v2(char *handle, struct memory *memory) {
    unsigned long long listed = !!number_in(handle, "") + !!number_in(handle, ".desktop");
    memory->total = 16ULL << 30;
    memory->reserved = 400 << 20;
    memory->used = (listed * 2048 + number_in(handle, ".unlisted") + 3) << 20;
    memory->free = memory->total - memory->reserved - memory->used;
    return 0;
}

int nvmlDeviceGetName(char *handle, char *text, unsigned size) {
    return tell(handle > handles && getenv("STUB_FASTER_GPU") ? "STUB_FASTER_GPU" : "STUB_GPU_NAME", "Stub", text, size);
}
