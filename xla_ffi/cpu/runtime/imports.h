// A shared library's table of imports, through which it calls the functions of others. Linux only.
#pragma once

#include <string_view>
#include <vector>

namespace jaxgrad::cpu {

class Import {
 public:
  Import(void** slot, bool is_locked) : slot_(slot), is_locked_(is_locked) {}

  void* function() const { return __atomic_load_n(slot_, __ATOMIC_ACQUIRE); }
  // Other threads may be calling through it. Gives whether the system allowed the change.
  bool point_at(void* function) const;

 private:
  void** slot_;
  bool is_locked_;  // Whether the loader made its page read-only.
};

// The entries for `function` in the loaded libraries whose file is called `library`.
std::vector<Import> imports_of(std::string_view library, std::string_view function);

}  // namespace jaxgrad::cpu
