// Generated code finds its callees among the process's global symbols. A library that is loaded globally makes all
// that it links global too, and our oneDNN would then stand in for parts of the one in PyTorch. Hence this go-between.
#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <climits>

#include "relayx_dnnl.h"

static std::atomic<relayx_dnnl_executor> connected;

void relayx_dnnl_connect(relayx_dnnl_executor executor) { connected = executor; }

int32_t relayx_dnnl_run(const char* region, int64_t bytes, void* const* tensors, int32_t threads, int32_t first,
                        int32_t last, char* message) {
  return connected.load()(region, bytes, tensors, threads, first, last, message);
}

int32_t relayx_dnnl_bind(void** tensors, int32_t position, void* data) {
  tensors[position] = data;
  return 0;
}

int32_t relayx_dnnl_sleep(int32_t* flag) {
  while (!__atomic_load_n(flag, __ATOMIC_ACQUIRE)) syscall(SYS_futex, flag, FUTEX_WAIT_PRIVATE, 0, nullptr);
  return 0;
}

int32_t relayx_dnnl_wake(int32_t* flag) {
  __atomic_store_n(flag, 1, __ATOMIC_RELEASE);
  syscall(SYS_futex, flag, FUTEX_WAKE_PRIVATE, INT_MAX);
  return 0;
}
