// One function for each kind of primitive, and the fusing of the elementwise steps that follow one.
#include <cstring>
#include <stdexcept>

#include "builder.h"

namespace relayx {
namespace {

using dnnl::algorithm;
using Attributes = dnnl::primitive_attr;

constexpr auto kInference = dnnl::prop_kind::forward_inference;
constexpr bool kAllowEmpty = true;

algorithm algorithm_of(std::string_view name) {
  static constexpr std::pair<std::string_view, algorithm> kAlgorithms[] = {
      {"relu", algorithm::eltwise_relu},
      {"clip", algorithm::eltwise_clip},
      {"linear", algorithm::eltwise_linear},
      {"logistic", algorithm::eltwise_logistic},
      {"tanh", algorithm::eltwise_tanh},
      {"gelu_erf", algorithm::eltwise_gelu_erf},
      {"gelu_tanh", algorithm::eltwise_gelu_tanh},
      {"swish", algorithm::eltwise_swish},
      {"hardswish", algorithm::eltwise_hardswish},
      {"sqrt", algorithm::eltwise_sqrt},
      {"square", algorithm::eltwise_square},
      {"abs", algorithm::eltwise_abs},
      {"add", algorithm::binary_add},
      {"sub", algorithm::binary_sub},
      {"mul", algorithm::binary_mul},
      {"div", algorithm::binary_div},
  };
  for (const auto& [known, value] : kAlgorithms) {
    if (name == known) return value;
  }
  throw std::invalid_argument("there is no step named " + std::string(name));
}

// With a scratchpad of oneDNN's own, a primitive could not run on two threads at once.
Attributes attributes_with(const dnnl::post_ops& post_ops = {}) {
  Attributes attributes;
  attributes.set_scratchpad_mode(dnnl::scratchpad_mode::user);
  attributes.set_fpmath_mode(dnnl::fpmath_mode::strict);
  attributes.set_post_ops(post_ops);
  return attributes;
}

// Reference code is hundreds of times slower than the rest.
bool is_fast(const dnnl::primitive_desc& primitive) {
  return primitive && std::strncmp(primitive.impl_info_str(), "ref", 3) != 0;
}

bool is_binary(const Step& step) { return step.list("in").size() == 2; }

// The layout in which kernels read the second operand of a binary step.
Layout operand_layout(const Tensor& operand, const Layout& result) {
  const Numbers shape = operand.layout.get_dims();
  return shape == result.get_dims() ? result : plain(shape);
}

// The same layout if it is channels-last or blocked by channels, and else row-major. For what else a transpose may
// leave, oneDNN mostly has only reference code.
Layout usual(const Layout& layout) {
  using Tag = dnnl::memory::format_tag;
  static constexpr Tag kTags[][3] = {{Tag::acb, Tag::aBc8b, Tag::aBc16b},
                                     {Tag::acdb, Tag::aBcd8b, Tag::aBcd16b},
                                     {Tag::acdeb, Tag::aBcde8b, Tag::aBcde16b}};
  const Numbers shape = layout.get_dims();
  if (shape.size() >= 3 && shape.size() <= 5 && layout != plain(shape)) {
    for (const Tag tag : kTags[shape.size() - 3]) {
      if (const Layout known(shape, DataType::f32, tag); known == layout) return known;
    }
  }
  return plain(shape);
}

// oneDNN counts the gaps between taps.
Numbers gaps(Numbers dilation) {
  for (int64_t& step : dilation) --step;
  return dilation;
}

}  // namespace

void Builder::add_convolution() {
  const Layout bias = plain(input(2).layout.get_dims());
  const auto describe_for = [&](DataType type) -> Describe {
    return [&, type](const Layout& result, const Attributes& attributes) {
      return dnnl::convolution_forward::primitive_desc(
          cpu(), kInference, algorithm::convolution_direct, any_layout(input(0).layout.get_dims(), type),
          any_layout(input(1).layout.get_dims(), type), bias, result, step().list("strides"),
          gaps(step().list("dilation")), step().list("before"), step().list("after"), attributes, kAllowEmpty);
    };
  };
  add_product(describe_for, any_layout(shape()));
}

void Builder::add_inner_product() {
  const Layout bias = plain(input(2).layout.get_dims());
  const auto describe_for = [&](DataType type) -> Describe {
    return [&, type](const Layout& result, const Attributes& attributes) {
      const Layout rows(input(0).layout.get_dims(), type, dnnl::memory::format_tag::ab);
      return dnnl::inner_product_forward::primitive_desc(
          cpu(), kInference, rows, any_layout(input(1).layout.get_dims(), type), bias, result, attributes, kAllowEmpty);
    };
  };
  add_product(describe_for, plain(shape()));
}

void Builder::add_matmul() {
  // Transposed matrices are read where they lie. oneDNN takes other strides too, but 3.13 can misread them.
  const auto readable = [](const Layout& layout, DataType type) {
    const Numbers shape = layout.get_dims();
    const size_t column = shape.size() - 1, row = column - 1;
    Numbers strides = plain(shape).get_strides(), transposed = strides;
    transposed.at(row) = 1;
    transposed[column] = shape[row];
    if (shape[row] > 1 && shape[column] > 1 && layout == Layout(shape, type, transposed)) strides = transposed;
    return Layout(shape, type, strides);
  };
  const auto describe_for = [&](DataType type) -> Describe {
    return [&, type](const Layout& result, const Attributes& attributes) {
      return dnnl::matmul::primitive_desc(cpu(), readable(input(0).layout, type), readable(input(1).layout, type),
                                          result, attributes, kAllowEmpty);
    };
  };
  add_product(describe_for, plain(shape()));
}

void Builder::add_pooling() {
  const algorithm kind = step().has("max")      ? algorithm::pooling_max
                         : step().has("padded") ? algorithm::pooling_avg_include_padding
                                                : algorithm::pooling_avg_exclude_padding;
  const Numbers& window = step().list("window");
  const auto describe = [&](const Layout& result, const Attributes& attributes) {
    return dnnl::pooling_forward::primitive_desc(cpu(), kInference, kind, usual(input(0).layout), result,
                                                 step().list("strides"), window, Numbers(window.size()),
                                                 step().list("before"), step().list("after"), attributes, kAllowEmpty);
  };
  add_primitive(describe, any_layout(shape()), {DNNL_ARG_SRC});
}

void Builder::add_softmax() {
  const algorithm kind = step().has("log") ? algorithm::softmax_log : algorithm::softmax_accurate;
  const auto describe = [&](const Layout& result, const Attributes& attributes) {
    return dnnl::softmax_forward::primitive_desc(cpu(), kInference, kind, result, result, 1, attributes, kAllowEmpty);
  };
  add_primitive(describe, plain(shape()), {DNNL_ARG_SRC});
}

void Builder::add_layer_norm() {
  const auto flags = dnnl::normalization_flags::use_scale | dnnl::normalization_flags::use_shift;
  const auto describe = [&](const Layout& result, const Attributes& attributes) {
    return dnnl::layer_normalization_forward::primitive_desc(cpu(), kInference, result, result, step().real("epsilon"),
                                                             flags, attributes, kAllowEmpty);
  };
  add_primitive(describe, plain(shape()), {DNNL_ARG_SRC, DNNL_ARG_SCALE, DNNL_ARG_SHIFT});
}

void Builder::add_batch_norm() {
  using Flags = dnnl::normalization_flags;
  const auto describe = [&](const Layout& result, const Attributes& attributes) {
    return dnnl::batch_normalization_forward::primitive_desc(
        cpu(), kInference, result, result, step().real("epsilon"),
        Flags::use_scale | Flags::use_shift | Flags::use_global_stats, attributes, kAllowEmpty);
  };
  add_primitive(describe, usual(input(0).layout),
                {DNNL_ARG_SRC, DNNL_ARG_SCALE, DNNL_ARG_SHIFT, DNNL_ARG_MEAN, DNNL_ARG_VARIANCE});
}

void Builder::add_reduction() {
  const algorithm kind = step().has("mean") ? algorithm::reduction_mean : algorithm::reduction_sum;
  const auto describe = [&](const Layout& result, const Attributes& attributes) {
    return dnnl::reduction::primitive_desc(cpu(), kind, plain(input(0).layout.get_dims()), result, 0, 0, attributes,
                                           kAllowEmpty);
  };
  add_primitive(describe, plain(shape()), {DNNL_ARG_SRC});
}

void Builder::add_concat() {
  std::vector<Layout> layouts;
  Arguments arguments;
  for (size_t position = 0; position < step().list("in").size(); ++position) {
    layouts.push_back(input(position).layout);
    arguments.emplace_back(DNNL_ARG_MULTIPLE_SRC + position, input(position));
  }
  const dnnl::concat::primitive_desc concat(cpu(), static_cast<int>(step().number("axis")), layouts, attributes_with());
  const Tensor result = allocate(concat.dst_desc());
  arguments.emplace_back(DNNL_ARG_DST, result);
  call(concat, arguments);
  results_.push_back(result);
}

void Builder::add_elementwise() {
  const algorithm kind = algorithm_of(step().op);
  const auto unary = [&](const Layout& result, const Attributes& attributes) {
    return dnnl::eltwise_forward::primitive_desc(cpu(), kInference, kind, result, result, step().real("alpha"),
                                                 step().real("beta"), attributes, kAllowEmpty);
  };
  const auto binary = [&](const Layout& result, const Attributes& attributes) {
    return dnnl::binary::primitive_desc(cpu(), kind, result, operand_layout(input(1), result), result, attributes,
                                        kAllowEmpty);
  };
  const Describe describe = is_binary(step()) ? Describe(binary) : Describe(unary);
  const Layout layout = usual(input(0).layout);
  const bool keeps_layout = is_fast(describe(layout, attributes_with()));
  add_primitive(describe, keeps_layout ? layout : plain(shape()), {DNNL_ARG_SRC_0, DNNL_ARG_SRC_1});
}

// Rounding to bfloat16 is a permission, which is used where oneDNN has fast code for it.
void Builder::add_product(const std::function<Describe(DataType)>& describe_for, const Layout& result) {
  const bool rounds = step().has("bfloat16") && is_fast(describe_for(DataType::bf16)(result, attributes_with()));
  add_primitive(describe_for(rounds ? DataType::bf16 : DataType::f32), result,
                {DNNL_ARG_SRC, DNNL_ARG_WEIGHTS, DNNL_ARG_BIAS}, rounds && step().has("feeds_products"));
}

size_t Builder::fusible_steps() const {
  size_t count = 0;
  while (results_.size() + count + 1 < plan_->step_count && (&step())[count + 1].has("fused")) ++count;
  return count;
}

// Takes as many of the steps that follow as the kernel can apply itself. The rest become primitives in their turn.
void Builder::add_primitive(const Describe& describe, const Layout& result, const std::vector<int>& roles,
                            bool may_round) {
  const dnnl::primitive_desc bare = describe(result, attributes_with());
  if (!bare) throw std::runtime_error("oneDNN has no " + step().op + " of these sizes; leave out the dnnl back end");
  const auto follower = [&](size_t position) -> const Step& { return (&step())[position + 1]; };
  const auto operand = [&](size_t position) { return results_.at(follower(position).list("in").at(1)); };
  const auto with_followers = [&](size_t count, const Layout& layout) {
    dnnl::post_ops post_ops;
    for (size_t position = 0; position < count; ++position) {
      const Step& next = follower(position);
      if (is_binary(next)) {
        post_ops.append_binary(algorithm_of(next.op), operand_layout(operand(position), bare.dst_desc()));
      } else {
        post_ops.append_eltwise(algorithm_of(next.op), next.real("alpha"), next.real("beta"));
      }
    }
    const dnnl::primitive_desc fused = describe(layout, attributes_with(post_ops));
    return fused && std::strcmp(fused.impl_info_str(), bare.impl_info_str()) == 0 ? fused : dnnl::primitive_desc();
  };

  size_t count = fusible_steps();
  dnnl::primitive_desc chosen;
  if (may_round) chosen = with_followers(count, any_layout(shape(), DataType::bf16));
  while (!chosen && count > 0 && !(chosen = with_followers(count, bare.dst_desc()))) --count;
  if (!chosen) chosen = bare;

  Arguments arguments;
  const auto pass = [&](int role, const Tensor& tensor) {
    arguments.emplace_back(role, conform(tensor, chosen.query_md(dnnl::query::exec_arg_md, role)));
  };
  for (size_t position = 0; position < step().list("in").size(); ++position) pass(roles.at(position), input(position));
  for (size_t position = 0; position < count; ++position) {
    if (!is_binary(follower(position))) continue;
    pass(DNNL_ARG_ATTR_MULTIPLE_POST_OP(static_cast<int>(position)) | DNNL_ARG_SRC_1, operand(position));
  }
  const Tensor written = allocate(chosen.dst_desc());
  arguments.emplace_back(DNNL_ARG_DST, written);
  call(chosen, arguments);
  results_.insert(results_.end(), count + 1, written);
}

}  // namespace relayx
