// Answers "how would this call run?" from shapes alone, through the planners that a real call uses.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <tuple>
#include <variant>
#include <vector>

#include "xla_ffi/plan/call.h"
#include "xla_ffi/plan/check.h"

namespace jaxgrad {

// NumPy's name for the dtype, the size of an element, and the shape.
using ArraySpec = std::tuple<std::string, int, std::vector<int64_t>>;
using AttributeMap = std::map<std::string, std::variant<std::vector<int64_t>, double>>;

// What a `Call` points to.
struct Attributes {
  std::vector<Ints> integers;
  std::vector<double> reals;
};

inline std::vector<Array> to_arrays(const std::vector<ArraySpec>& specs) {
  static const std::map<std::string, DType> kDTypes = {
      {"float16", DType::kF16}, {"bfloat16", DType::kBF16}, {"float32", DType::kF32},
      {"float64", DType::kF64}, {"complex64", DType::kC64}, {"complex128", DType::kC128},
      {"int32", DType::kS32},   {"int64", DType::kS64}};
  std::vector<Array> arrays;
  for (const auto& [name, item_bytes, dims] : specs) {
    const auto known = kDTypes.find(name);
    arrays.push_back(
        {known == kDTypes.end() ? DType::kOther : known->second, item_bytes, dims, nullptr});
  }
  return arrays;
}

inline const Kernel& kernel_named(const std::string& name) {
  const auto kernel = std::find_if(kKernels.begin(), kKernels.end(),
                                   [&](const Kernel& kernel) { return kernel.name == name; });
  require(kernel != kKernels.end(), "there is no kernel named ", name);
  return *kernel;
}

template <typename T>
const T& attribute_named(std::string_view name, const AttributeMap& given) {
  const auto found = given.find(std::string(name));
  const T* value = found == given.end() ? nullptr : std::get_if<T>(&found->second);
  require(value != nullptr, "the attribute ", name, " is missing, or of another type");
  return *value;
}

inline Attributes attributes_for(const Kernel& kernel, const AttributeMap& given) {
  Attributes attributes;
  for (const std::string_view name : kernel.attributes)
    attributes.integers.emplace_back(attribute_named<std::vector<int64_t>>(name, given));
  for (const std::string_view name : kernel.reals)
    attributes.reals.push_back(attribute_named<double>(name, given));
  return attributes;
}

template <typename Backend>
std::string describe(const std::string& name, const std::vector<ArraySpec>& operands,
                     const std::vector<ArraySpec>& results, const AttributeMap& attributes) {
  const Kernel& kernel = kernel_named(name);
  const std::vector<Array> in = to_arrays(operands), out = to_arrays(results);
  const auto [integers, reals] = attributes_for(kernel, attributes);
  const std::optional<Plan> plan = kernel.plan({in, out, integers, reals});
  return plan ? Backend::strategy(*plan) : "nothing to do";
}

}  // namespace jaxgrad
