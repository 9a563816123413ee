/* Stands in for libcuda.so.1 and libnvidia-ml.so.1. It reports two GPUs, and appends the id of each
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

int nvmlDeviceGetUUID(char *handle, char *text, unsigned size) {
    snprintf(text, size, "GPU-%s-%d", getenv("STUB_UUID") ? getenv("STUB_UUID") : "stub", (int)(handle - handles));
    return 0;
}

struct process {
    unsigned pid;
    unsigned long long memory;
    unsigned instance, compute_instance;
};

/* A GPU has one process of 2 GiB if the folder STUB_PROCESSES has a file named by its index, with that process's id. */
int nvmlDeviceGetComputeRunningProcesses_v3(char *handle, unsigned *count, struct process *found) {
    char path[4096];
    unsigned pid;
    snprintf(path, sizeof path, "%s/%d", getenv("STUB_PROCESSES") ? getenv("STUB_PROCESSES") : "", (int)(handle - handles));
    FILE *file = fopen(path, "r");
    *count = file && fscanf(file, "%u", &pid) == 1;
    if (file) fclose(file);
    if (*count && !found) return 7; /* NVML_ERROR_INSUFFICIENT_SIZE */
    if (*count) *found = (struct process){pid, 2ULL << 30, 0, 0};
    return 0;
}

int nvmlDeviceGetName(void *handle, char *text, unsigned size) { return tell("STUB_GPU_NAME", "Stub", text, size); }
