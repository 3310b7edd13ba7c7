// Turns a description into a plan for this CPU. Each primitive picks its layouts, and a tensor is reordered only where
// its reader wants another layout than its writer gave it.
#pragma once

#include <functional>
#include <memory>

#include "description.h"
#include "plan.h"

namespace relayx {

using DataType = dnnl::memory::data_type;

// Row-major float32.
Layout plain(const Numbers& shape);
// For a primitive to choose.
Layout any_layout(const Numbers& shape, DataType type = DataType::f32);

class Builder {
 public:
  explicit Builder(std::string_view region);
  std::shared_ptr<const Plan> build();

 private:
  // Describes a primitive with this result and these attributes. The answer is empty if oneDNN has none.
  using Describe = std::function<dnnl::primitive_desc(const Layout&, const dnnl::primitive_attr&)>;

  // The line that is being built, and its inputs.
  const Step& step() const { return description_.steps[results_.size()]; }
  Tensor input(size_t position) const { return results_.at(step().list("in").at(position)); }
  Numbers shape() const { return step().list("shape"); }

  // builder.cc: tensors and their layouts.
  void add_step();
  void add_constant();
  void add_reshape();
  void add_transpose();
  void add_slice();
  void add_output();
  Tensor allocate(const Layout& layout, Home home = Home::kWorkspace, size_t place = 0);
  Tensor conform(const Tensor& tensor, const Layout& wanted);
  void copy(const Tensor& from, const Tensor& to);
  void call(const dnnl::primitive_desc_base& primitive, Arguments arguments);

  // primitives.cc
  void add_convolution();
  void add_inner_product();
  void add_matmul();
  void add_pooling();
  void add_softmax();
  void add_layer_norm();
  void add_batch_norm();
  void add_reduction();
  void add_concat();
  void add_elementwise();
  void add_product(const std::function<Describe(DataType)>& describe_for, const Layout& result);
  void add_primitive(const Describe& describe, const Layout& result, const std::vector<int>& roles,
                     bool may_round = false);
  size_t fusible_steps() const;

  std::string_view region_;
  Description description_;
  std::shared_ptr<Plan> plan_ = std::make_shared<Plan>();
  // Of each line so far.
  std::vector<Tensor> results_;
  // The calls that run once, to reorder weights.
  std::vector<Call> packing_;
  // For each buffer, the layouts in which it has been read and the reordered copies.
  std::multimap<size_t, std::pair<Layout, Tensor>> copies_;
};

}  // namespace relayx
