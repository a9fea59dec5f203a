/* What every HIP call does first. One lock guards all of the stand-in but the running kernel. */
#pragma once

#include <pthread.h>

#include "base/cleanup.h"
#include "tests/standin/standin.h"

enum hip_error {
    HIP_OK = 0,
    HIP_INVALID_VALUE = 1,
    HIP_OUT_OF_MEMORY = 2,
    HIP_INVALID_CONFIGURATION = 9,
    HIP_NO_DEVICE = 100,
    HIP_INVALID_DEVICE = 101,
    HIP_INVALID_IMAGE = 200,
    HIP_NO_BINARY_FOR_GPU = 209,
    HIP_INVALID_HANDLE = 400,
    HIP_NOT_FOUND = 500,
    HIP_NOT_READY = 600,
    HIP_ILLEGAL_ADDRESS = 700,
    HIP_ALREADY_REGISTERED = 712,
    HIP_NOT_REGISTERED = 713,
    HIP_NOT_SUPPORTED = 801,
    HIP_CAPTURE_UNSUPPORTED = 900,
    HIP_CAPTURE_IMPLICIT = 906,
};

extern pthread_mutex_t call_lock;
extern _Thread_local int call_device; /* as set by hipSetDevice() */
extern _Thread_local int call_capture_mode;

/* Returns `error`, and leaves it for hipGetLastError(). Before ROCm 7, the next call clears it. */
enum hip_error call_fail(enum hip_error error);

/* Takes the lock, and says whether the call is to fail. */
enum hip_error call_begin(const char *name);
void call_end(const enum hip_error *verdict);

#define CALL_BEGIN()                                                  \
    CLEANUP(call_end) enum hip_error verdict_ = call_begin(__func__); \
    if (verdict_ != HIP_OK)                                           \
    return verdict_

#define HIP_CALL(name, ...)                          \
    STANDIN_EXPORT enum hip_error name(__VA_ARGS__); \
    enum hip_error name(__VA_ARGS__)

/* A call that dlsym() finds only from some release of ROCm on. */
#define HIP_CALL_SINCE(major, minor, name, ...)                                            \
    static enum hip_error name##_body(__VA_ARGS__);                                        \
    __attribute__((used)) static __typeof__(name##_body) *name##_find(void)                \
    {                                                                                      \
        return standin.version >= standin_version(major, minor) ? name##_body : NULL;      \
    }                                                                                      \
    STANDIN_EXPORT enum hip_error name(__VA_ARGS__) __attribute__((ifunc(#name "_find"))); \
    static enum hip_error name##_body(__VA_ARGS__)
