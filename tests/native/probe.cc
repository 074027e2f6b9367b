// A kernel that only says which attributes it was given, behind the real handlers.
#include <sstream>

#include "xla_ffi/binding/handlers.h"

namespace jaxgrad {
namespace {

std::optional<Plan> plan_probe(const Call& call) {
  std::ostringstream given;
  given.precision(17);
  given << "axis " << call.attributes[0][0] << ", scale " << call.reals[0] << ", epsilon "
        << call.reals[1];
  throw std::invalid_argument(given.str());
}

constexpr std::string_view kIntegers[] = {"axis"}, kReals[] = {"scale", "epsilon"};
constexpr std::array kProbe = {Kernel{"probe", plan_probe, kIntegers, kReals}};

struct NoBackend {
  using Context = ffi::ThreadPool;
  static constexpr bool kCommandBuffers = false;
  static void run(const Plan&, const Call&, ffi::ThreadPool&) {}
};

}  // namespace

extern "C" XLA_FFI_Error* probe(XLA_FFI_CallFrame* frame) {
  return Handlers<NoBackend, kProbe>::all()[0].execute(frame);
}

}  // namespace jaxgrad
