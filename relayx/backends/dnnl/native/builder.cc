#include "builder.h"

#include <algorithm>
#include <numeric>
#include <stdexcept>

namespace relayx {

Layout plain(const Numbers& shape) {
  Numbers strides(shape.size(), 1);
  for (size_t axis = shape.size(); axis > 1; --axis) strides[axis - 2] = strides[axis - 1] * shape[axis - 1];
  return {shape, DataType::f32, strides};
}

Layout any_layout(const Numbers& shape, DataType type) { return {shape, type, dnnl::memory::format_tag::any}; }

Builder::Builder(std::string_view region) : region_(region), description_(parse(region)) {}

std::shared_ptr<const Plan> Builder::build() {
  plan_->step_count = description_.steps.size();
  while (results_.size() < plan_->step_count) add_step();
  plan_->finish(region_.data(), packing_);
  return plan_;
}

void Builder::add_step() {
  static const std::pair<std::string_view, void (Builder::*)()> kAdders[] = {
      {"constant", &Builder::add_constant},
      {"slice", &Builder::add_slice},
      {"reshape", &Builder::add_reshape},
      {"transpose", &Builder::add_transpose},
      {"output", &Builder::add_output},
      {"convolution", &Builder::add_convolution},
      {"inner_product", &Builder::add_inner_product},
      {"matmul", &Builder::add_matmul},
      {"pooling", &Builder::add_pooling},
      {"softmax", &Builder::add_softmax},
      {"layer_norm", &Builder::add_layer_norm},
      {"batch_norm", &Builder::add_batch_norm},
      {"reduction", &Builder::add_reduction},
      {"concat", &Builder::add_concat},
  };
  if (step().op == "input") {
    return results_.push_back(allocate(plain(shape()), Home::kArgument, step().number("position")));
  }
  for (const auto& [op, add] : kAdders) {
    if (step().op == op) return (this->*add)();
  }
  add_elementwise();
}

void Builder::add_constant() {
  const Layout layout = plain(shape());
  const size_t start = description_.data_offset + step().number("offset");
  if (start > region_.size() || layout.get_size() > region_.size() - start) {
    throw std::out_of_range("a constant lies outside it");
  }
  results_.push_back(allocate(layout, Home::kRegion, start));
}

// oneDNN also reshapes blocked layouts, but version 3.2 can then put the block on the wrong axis.
void Builder::add_reshape() {
  const Tensor source = input(0);
  if (!source.layout.get_inner_nblks()) {
    const Layout viewed = source.layout.reshape(shape(), /*allow_empty=*/true);
    if (viewed) return results_.push_back({viewed, source.buffer});
  }
  const Tensor copied = conform(source, plain(source.layout.get_dims()));
  results_.push_back({copied.layout.reshape(shape()), copied.buffer});
}

void Builder::add_transpose() {
  const Numbers& axes = step().list("axes");
  std::vector<int> destinations(axes.size());
  for (size_t axis = 0; axis < axes.size(); ++axis) destinations.at(axes[axis]) = static_cast<int>(axis);
  results_.push_back({input(0).layout.permute_axes(destinations), input(0).buffer});
}

// The copy keeps the order of the axes in memory, so that a channels-last tensor stays so.
void Builder::add_slice() {
  const Tensor source =
      input(0).layout.get_inner_nblks() ? conform(input(0), plain(input(0).layout.get_dims())) : input(0);
  const Layout part = source.layout.submemory_desc(shape(), step().list("starts"));
  Numbers strides = part.get_strides(), axes(strides.size());
  std::iota(axes.rbegin(), axes.rend(), 0);
  std::stable_sort(axes.begin(), axes.end(), [&](int64_t a, int64_t b) { return strides[a] < strides[b]; });
  int64_t stride = 1;
  for (const int64_t axis : axes) strides[axis] = std::exchange(stride, stride * shape()[axis]);
  const Tensor result = allocate({shape(), DataType::f32, strides});
  copy({part, source.buffer}, result);
  results_.push_back(result);
}

void Builder::add_output() {
  const Tensor source = input(0), output = allocate(plain(shape()), Home::kArgument, step().number("position"));
  Buffer& buffer = plan_->buffers[source.buffer];
  if (buffer.home == Home::kWorkspace && source.layout == output.layout && buffer.bytes == output.layout.get_size()) {
    buffer = plan_->buffers[output.buffer];  // Its writer can write it there in the first place.
  } else {
    copy(source, output);
  }
  results_.push_back(output);
}

Tensor Builder::allocate(const Layout& layout, Home home, size_t place) {
  plan_->buffers.push_back({home, place, layout.get_size()});
  return {layout, plan_->buffers.size() - 1};
}

Tensor Builder::conform(const Tensor& tensor, const Layout& wanted) {
  if (tensor.layout == wanted) return {wanted, tensor.buffer};
  for (auto [known, end] = copies_.equal_range(tensor.buffer); known != end; ++known) {
    const auto& [source, copied] = known->second;
    if (source == tensor.layout && copied.layout == wanted) return {wanted, copied.buffer};
  }
  const Home home = plan_->buffers[tensor.buffer].home;
  const Tensor copied =
      allocate(wanted, home == Home::kRegion || home == Home::kPacked ? Home::kPacked : Home::kWorkspace);
  copy(tensor, copied);
  copies_.insert({tensor.buffer, {tensor.layout, copied}});
  return copied;
}

void Builder::copy(const Tensor& from, const Tensor& to) {
  const Arguments arguments = {{DNNL_ARG_FROM, from}, {DNNL_ARG_TO, to}};
  dnnl::primitive_attr attributes;
  if (plan_->buffers[to.buffer].home == Home::kPacked) {
    const dnnl::reorder::primitive_desc reorder(cpu(), from.layout, cpu(), to.layout, attributes);
    return packing_.push_back({dnnl::reorder(reorder), arguments, results_.size()});
  }
  attributes.set_scratchpad_mode(dnnl::scratchpad_mode::user);
  call(dnnl::reorder::primitive_desc(cpu(), from.layout, cpu(), to.layout, attributes), arguments);
}

void Builder::call(const dnnl::primitive_desc_base& primitive, Arguments arguments) {
  if (const Layout scratch = primitive.scratchpad_desc(); scratch.get_size()) {
    arguments.emplace_back(DNNL_ARG_SCRATCHPAD, allocate(scratch));
  }
  plan_->calls.push_back({dnnl::primitive(primitive.get()), std::move(arguments), results_.size()});
}

}  // namespace relayx
