// Keeps each region's plan from one call to the next.
#pragma once

#include <memory>
#include <string_view>

#include "plan.h"

namespace relayx {

std::shared_ptr<const Plan> plan_for(std::string_view region, int threads);

struct Counts {
  int64_t held;
  int64_t prepared;
};

Counts count_plans();

}  // namespace relayx
