// A region that is ready to run: primitives in order, weights in their layouts, and a place for every tensor.
#pragma once

#include <oneapi/dnnl/dnnl.hpp>

#include <utility>
#include <vector>

namespace relayx {

using Layout = dnnl::memory::desc;

// Memory that goes back to the system when it is dropped, in huge pages if there are any.
class Pages {
 public:
  Pages() = default;
  Pages(const Pages&) = delete;
  Pages& operator=(const Pages&) = delete;
  ~Pages();

  // What it held is lost if it must grow.
  void reserve(size_t bytes);
  char* data() const { return data_; }

 private:
  char* data_ = nullptr;
  size_t bytes_ = 0;
};

enum class Home { kArgument, kRegion, kPacked, kWorkspace };

struct Buffer {
  Home home;
  // An argument's position, or else an offset in bytes.
  size_t place;
  size_t bytes;
};

struct Tensor {
  Layout layout;
  size_t buffer;
};

using Arguments = std::vector<std::pair<int, Tensor>>;

struct Call {
  dnnl::primitive primitive;
  Arguments arguments;
  // The line of the description that it serves.
  size_t step;
};

const dnnl::engine& cpu();

// Once finished it never changes and points into no model, so any threads and any equal models may share it.
class Plan {
 public:
  std::vector<Buffer> buffers;
  std::vector<Call> calls;
  size_t step_count = 0;

  // Places the buffers, and makes the calls that pack the weights.
  void finish(const char* region, const std::vector<Call>& packing);
  void run(const char* region, void* const* tensors, size_t first, size_t last) const;

 private:
  void place_workspace();
  void execute(const Call& call, const dnnl::stream& stream, const char* region, void* const* tensors,
               char* workspace) const;

  Pages packed_;
  size_t workspace_bytes_ = 0;
};

}  // namespace relayx
