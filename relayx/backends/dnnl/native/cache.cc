// Plans are found by the digest of a region's steps and weights, never by an address, so two models cannot be confused.
//
// Nothing tells a kernel that its model has been dropped. So before a plan is added, those go whose region is no longer
// at the address where it was last seen. A wrong guess there costs time or memory, but never changes a result.
#include "cache.h"

#include <fcntl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <map>
#include <mutex>

#include "builder.h"
#include "description.h"

namespace relayx {
namespace {

struct Entry {
  std::shared_ptr<const Plan> plan;
  const char* last_seen;
};

struct Cache {
  std::mutex mutex;
  // Primitives are made for one number of threads.
  std::map<std::pair<std::string, int>, Entry> entries;
  int64_t prepared = 0;
};

Cache& the_cache() {
  static auto* cache = new Cache;  // Never destroyed, like the engine.
  return *cache;
}

// The address may have been freed, so the kernel reads it for us: that gives an error where a load would crash.
bool is_still_at(const char* address, const std::string& identity) {
  int ends[2];
  if (pipe2(ends, O_CLOEXEC | O_NONBLOCK) != 0) return true;
  std::string found(identity.size(), '\0');
  const bool is_readable =
      syscall(SYS_write, ends[1], address, found.size()) > 0 && read(ends[0], found.data(), found.size()) > 0;
  close(ends[0]);
  close(ends[1]);
  return is_readable && found == identity;
}

}  // namespace

std::shared_ptr<const Plan> plan_for(std::string_view region, int threads) {
  const std::pair key(std::string(identity_of(region)), threads);
  Cache& cache = the_cache();
  std::unique_lock lock(cache.mutex);
  if (const auto known = cache.entries.find(key); known != cache.entries.end()) {
    known->second.last_seen = region.data();
    return known->second.plan;
  }
  for (auto entry = cache.entries.begin(); entry != cache.entries.end();) {
    entry = is_still_at(entry->second.last_seen, entry->first.first) ? std::next(entry) : cache.entries.erase(entry);
  }
  lock.unlock();  // Other models go on running meanwhile.
  const Entry entry{Builder(region).build(), region.data()};
  lock.lock();
  ++cache.prepared;
  return cache.entries.emplace(key, entry).first->second.plan;
}

Counts count_plans() {
  Cache& cache = the_cache();
  const std::lock_guard lock(cache.mutex);
  return {static_cast<int64_t>(cache.entries.size()), cache.prepared};
}

}  // namespace relayx
