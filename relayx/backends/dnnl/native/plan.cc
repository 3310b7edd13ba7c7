#include "plan.h"

#include <sys/mman.h>

#include <map>
#include <new>
#include <unordered_map>

namespace relayx {
namespace {

// Whole cache lines, and one more: some kernels load a full vector at a tensor's end.
size_t padded(size_t bytes) { return (bytes + 127) / 64 * 64; }

}  // namespace

Pages::~Pages() {
  if (data_) munmap(data_, bytes_);
}

void Pages::reserve(size_t bytes) {
  if (bytes <= bytes_) return;
  void* fresh = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (fresh == MAP_FAILED) throw std::bad_alloc();
  madvise(fresh, bytes, MADV_HUGEPAGE);
  if (data_) munmap(data_, bytes_);
  data_ = static_cast<char*>(fresh);
  bytes_ = bytes;
}

const dnnl::engine& cpu() {
  // Never destroyed, since a thread may still be running a model when the process exits.
  static const auto* engine = new dnnl::engine(dnnl::engine::kind::cpu, 0);
  return *engine;
}

void Plan::finish(const char* region, const std::vector<Call>& packing) {
  size_t packed_bytes = 0;
  for (Buffer& buffer : buffers) {
    if (buffer.home == Home::kPacked) buffer.place = std::exchange(packed_bytes, packed_bytes + padded(buffer.bytes));
  }
  packed_.reserve(packed_bytes);
  place_workspace();
  dnnl::stream stream(cpu());
  for (const Call& call : packing) execute(call, stream, region, nullptr, nullptr);
  stream.wait();
}

// Each buffer takes the lowest gap that fits, from its first use to its last.
void Plan::place_workspace() {
  std::vector<size_t> uses_left(buffers.size());
  for (const Call& call : calls) {
    for (const auto& argument : call.arguments) ++uses_left[argument.second.buffer];
  }
  std::vector<bool> is_placed(buffers.size());
  std::map<size_t, size_t> taken;
  for (const Call& call : calls) {
    for (const auto& [role, tensor] : call.arguments) {
      Buffer& buffer = buffers[tensor.buffer];
      if (buffer.home != Home::kWorkspace || is_placed[tensor.buffer]) continue;
      is_placed[tensor.buffer] = true;
      buffer.place = 0;
      for (const auto& [start, end] : taken) {
        if (buffer.place + padded(buffer.bytes) <= start) break;
        buffer.place = end;
      }
      taken[buffer.place] = buffer.place + padded(buffer.bytes);
      workspace_bytes_ = std::max(workspace_bytes_, taken[buffer.place]);
    }
    for (const auto& [role, tensor] : call.arguments) {
      const Buffer& buffer = buffers[tensor.buffer];
      if (--uses_left[tensor.buffer] == 0 && buffer.home == Home::kWorkspace) taken.erase(buffer.place);
    }
  }
}

void Plan::run(const char* region, void* const* tensors, size_t first, size_t last) const {
  // A thread runs one region at a time, so all its regions share one workspace.
  thread_local Pages workspace;
  workspace.reserve(workspace_bytes_);
  dnnl::stream stream(cpu());
  for (const Call& call : calls) {
    if (first <= call.step && call.step < last) execute(call, stream, region, tensors, workspace.data());
  }
  stream.wait();
}

void Plan::execute(const Call& call, const dnnl::stream& stream, const char* region, void* const* tensors,
                   char* workspace) const {
  const auto address = [&](const Buffer& buffer) -> void* {
    if (buffer.home == Home::kArgument) return tensors[buffer.place];
    if (buffer.home == Home::kRegion) return const_cast<char*>(region) + buffer.place;
    return (buffer.home == Home::kPacked ? packed_.data() : workspace) + buffer.place;
  };
  std::unordered_map<int, dnnl::memory> memories;
  for (const auto& [role, tensor] : call.arguments) {
    memories.emplace(role, dnnl::memory(tensor.layout, cpu(), address(buffers[tensor.buffer])));
  }
  call.primitive.execute(stream, memories);
}

}  // namespace relayx
