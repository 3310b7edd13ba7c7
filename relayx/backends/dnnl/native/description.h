// Reads the description of a region. docs/dnnl.md gives the format.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <vector>

namespace relayx {

using Numbers = std::vector<int64_t>;

// One line. Its result is known to later lines by the line's number.
struct Step {
  std::string op;
  std::map<std::string, Numbers> fields;

  bool has(const char* key) const { return fields.count(key) != 0; }
  const Numbers& list(const char* key) const;
  int64_t number(const char* key) const { return list(key).at(0); }
  // A float32, which is written as its bits. Zero if it is absent.
  float real(const char* key) const;
};

struct Description {
  std::vector<Step> steps;
  // Where the constants start.
  size_t data_offset;
};

// The first line, which has the format's version and a digest of all the rest. Throws if the version is not ours.
std::string_view identity_of(std::string_view region);

Description parse(std::string_view region);

}  // namespace relayx
