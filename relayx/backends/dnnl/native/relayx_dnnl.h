// The C interface of the dnnl back end. Saved models call it, so a released function never changes.
#ifndef RELAYX_DNNL_H_
#define RELAYX_DNNL_H_

#include <stdint.h>

#define RELAYX_DNNL_ABI 1
#define RELAYX_DNNL_MESSAGE_BYTES 512
#define RELAYX_DNNL_EXPORT __attribute__((visibility("default")))

#ifdef __cplusplus
extern "C" {
#endif

// librelayx_dnnl.so, which links oneDNN and is loaded privately.

RELAYX_DNNL_EXPORT int32_t relayx_dnnl_abi(void);

// Runs the steps of `region` from `first` up to `last` on `threads` threads. One thread makes all the calls for one
// pass through a region, in order. `tensors` has the inputs, then the outputs. Returns 0, or 1 after writing `message`.
RELAYX_DNNL_EXPORT int32_t relayx_dnnl_execute(const char* region, int64_t bytes, void* const* tensors, int32_t threads,
                                               int32_t first, int32_t last, char* message);

// How many regions are prepared now, and how many have ever been.
RELAYX_DNNL_EXPORT void relayx_dnnl_count(int64_t* held, int64_t* prepared);

// librelayx_dnnl_bridge.so, which links nothing and is loaded globally, for generated code to call.

typedef int32_t (*relayx_dnnl_executor)(const char*, int64_t, void* const*, int32_t, int32_t, int32_t, char*);

RELAYX_DNNL_EXPORT void relayx_dnnl_connect(relayx_dnnl_executor executor);

// Calls the connected `relayx_dnnl_execute`.
RELAYX_DNNL_EXPORT int32_t relayx_dnnl_run(const char* region, int64_t bytes, void* const* tensors, int32_t threads,
                                           int32_t first, int32_t last, char* message);

// Sets `tensors[position]`, since TIR has no arrays of pointers. This and the next two return 0.
RELAYX_DNNL_EXPORT int32_t relayx_dnnl_bind(void** tensors, int32_t position, void* data);

// Sleeps until `relayx_dnnl_wake` is called on `flag`, which starts as 0.
RELAYX_DNNL_EXPORT int32_t relayx_dnnl_sleep(int32_t* flag);
RELAYX_DNNL_EXPORT int32_t relayx_dnnl_wake(int32_t* flag);

#ifdef __cplusplus
}
#endif

#endif  // RELAYX_DNNL_H_
