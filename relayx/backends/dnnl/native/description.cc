#include "description.h"

#include <charconv>
#include <cstring>
#include <stdexcept>

namespace relayx {
namespace {

constexpr std::string_view kFormat = "relayx-dnnl 1 ";
constexpr size_t kDigestLength = 64;
constexpr size_t kDataAlignment = 64;

// Removes and returns what comes before the separator.
std::string_view take(std::string_view& text, char separator) {
  const std::string_view head = text.substr(0, text.find(separator));
  text.remove_prefix(std::min(head.size() + 1, text.size()));
  return head;
}

Numbers parse_numbers(std::string_view text) {
  Numbers numbers;
  while (!text.empty()) {
    const std::string_view word = take(text, ',');
    const auto [end, error] = std::from_chars(word.data(), word.data() + word.size(), numbers.emplace_back());
    if (error != std::errc() || end != word.data() + word.size()) throw std::invalid_argument("a number is malformed");
  }
  return numbers;
}

}  // namespace

const Numbers& Step::list(const char* key) const {
  if (!has(key)) throw std::invalid_argument(op + " lacks its " + key);
  return fields.at(key);
}

float Step::real(const char* key) const {
  const auto bits = static_cast<uint32_t>(has(key) ? number(key) : 0);
  float value;
  std::memcpy(&value, &bits, sizeof value);
  return value;
}

std::string_view identity_of(std::string_view region) {
  if (region.substr(0, kFormat.size()) != kFormat) {
    throw std::runtime_error(
        "the dnnl back end cannot read this version of its format; upgrade relayx, or compile the model again");
  }
  return region.substr(0, kFormat.size() + kDigestLength);
}

Description parse(std::string_view region) {
  std::string_view text = take(region, '\0');
  Description description{{}, (text.size() / kDataAlignment + 1) * kDataAlignment};
  take(text, '\n');
  while (!text.empty()) {
    std::string_view line = take(text, '\n');
    Step& step = description.steps.emplace_back();
    step.op = take(line, ' ');
    while (!line.empty()) {
      std::string_view field = take(line, ' ');
      const std::string key(take(field, '='));
      step.fields[key] = parse_numbers(field);
    }
  }
  return description;
}

}  // namespace relayx
