// The library's entry points. No exception passes them.
#include <cstdio>
#include <stdexcept>

#include "cache.h"
#include "relayx_dnnl.h"

// Weak, so that they are those of whichever OpenMP runtime oneDNN uses, and null if it uses none.
extern "C" {
__attribute__((weak, visibility("default"))) int omp_get_max_threads();
__attribute__((weak, visibility("default"))) void omp_set_num_threads(int);
__attribute__((weak, visibility("default"))) int omp_pause_resource_all(int);
}

namespace {

// PyTorch shares OpenMP's setting, so it is put back.
class ThreadCount {
 public:
  explicit ThreadCount(int threads) : before_(omp_get_max_threads ? omp_get_max_threads() : 0) {
    if (before_) omp_set_num_threads(threads);
  }
  ThreadCount(const ThreadCount&) = delete;
  ThreadCount& operator=(const ThreadCount&) = delete;
  ~ThreadCount() {
    if (before_) omp_set_num_threads(before_);
  }

 private:
  int before_;
};

// Idle OpenMP threads spin for milliseconds without yielding, on the cores that TVM's next kernel needs.
void dismiss_threads() {
  constexpr int kSoftPause = 1;
  if (omp_pause_resource_all) omp_pause_resource_all(kSoftPause);
}

}  // namespace

int32_t relayx_dnnl_abi() { return RELAYX_DNNL_ABI; }

int32_t relayx_dnnl_execute(const char* region, int64_t bytes, void* const* tensors, int32_t threads, int32_t first,
                            int32_t last, char* message) {
  const auto fail = [&](const char* before, const char* cause, const char* after) {
    std::snprintf(message, RELAYX_DNNL_MESSAGE_BYTES, "%s%s%s", before, cause, after);
    return 1;
  };
  try {
    const ThreadCount count(threads);
    const auto plan = relayx::plan_for({region, static_cast<size_t>(bytes)}, threads);
    plan->run(region, tensors, first, last);
    if (threads > 1 && static_cast<size_t>(last) >= plan->step_count) dismiss_threads();
    return 0;
  } catch (const dnnl::error& error) {
    return fail("oneDNN ", error.what(), "; compile the model without the dnnl back end");
  } catch (const std::bad_alloc&) {
    return fail("the dnnl back end ran out of memory", "", "; free some, or use a smaller batch");
  } catch (const std::logic_error& error) {
    return fail("a region of the dnnl back end is damaged (", error.what(), "); compile the model again");
  } catch (const std::exception& error) {
    return fail("", error.what(), "");
  }
}

void relayx_dnnl_count(int64_t* held, int64_t* prepared) {
  const relayx::Counts counts = relayx::count_plans();
  *held = counts.held;
  *prepared = counts.prepared;
}
