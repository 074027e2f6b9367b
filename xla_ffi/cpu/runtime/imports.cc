#include "xla_ffi/cpu/runtime/imports.h"

#ifdef __linux__

#include <link.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstdint>
#include <span>

namespace jaxgrad::cpu {
namespace {

struct Search {
  std::string_view library, function;
  std::vector<Import> found;
};

uintptr_t page_of(uintptr_t address) { return address - address % sysconf(_SC_PAGESIZE); }

int search_library(dl_phdr_info* library, size_t, void* state) {
  Search& search = *static_cast<Search*>(state);
  const std::string_view path = library->dlpi_name;
  if (path.substr(path.rfind('/') + 1) != search.library) return 0;

  const uintptr_t base = library->dlpi_addr;
  uintptr_t dynamic[DT_NUM] = {}, locked_begin = 0, locked_end = 0;
  for (const Elf64_Phdr& segment : std::span(library->dlpi_phdr, library->dlpi_phnum)) {
    const uintptr_t start = base + segment.p_vaddr;
    if (segment.p_type == PT_GNU_RELRO)
      locked_begin = page_of(start), locked_end = page_of(start + segment.p_memsz);
    if (segment.p_type != PT_DYNAMIC) continue;
    for (auto* entry = reinterpret_cast<const Elf64_Dyn*>(start); entry->d_tag != DT_NULL;
         ++entry) {
      if (entry->d_tag < DT_NUM) dynamic[entry->d_tag] = entry->d_un.d_val;
    }
  }
  // The loader has usually made these absolute.
  const auto address = [&](int tag) {
    return dynamic[tag] < base ? base + dynamic[tag] : dynamic[tag];
  };
  const auto* symbols = reinterpret_cast<const Elf64_Sym*>(address(DT_SYMTAB));
  const auto* names = reinterpret_cast<const char*>(address(DT_STRTAB));
  for (const auto& [table, bytes] : {std::pair{DT_JMPREL, DT_PLTRELSZ}, {DT_RELA, DT_RELASZ}}) {
    const auto* entries = reinterpret_cast<const Elf64_Rela*>(address(table));
    for (const Elf64_Rela& entry : std::span(entries, dynamic[bytes] / sizeof(Elf64_Rela))) {
      const auto type = ELF64_R_TYPE(entry.r_info);
      const bool is_import = type == R_X86_64_JUMP_SLOT || type == R_X86_64_GLOB_DAT ||
                             type == R_AARCH64_JUMP_SLOT || type == R_AARCH64_GLOB_DAT;
      if (!is_import || names + symbols[ELF64_R_SYM(entry.r_info)].st_name != search.function)
        continue;
      const uintptr_t slot = base + entry.r_offset;
      search.found.emplace_back(reinterpret_cast<void**>(slot),
                                locked_begin <= slot && slot < locked_end);
    }
  }
  return 0;
}

}  // namespace

bool Import::point_at(void* function) const {
  void* page = reinterpret_cast<void*>(page_of(reinterpret_cast<uintptr_t>(slot_)));
  if (is_locked_ && mprotect(page, 1, PROT_READ | PROT_WRITE) != 0) return false;
  __atomic_store_n(slot_, function, __ATOMIC_RELEASE);
  if (is_locked_) mprotect(page, 1, PROT_READ);
  return true;
}

std::vector<Import> imports_of(std::string_view library, std::string_view function) {
  Search search{library, function, {}};
  dl_iterate_phdr(search_library, &search);
  return std::move(search.found);
}

}  // namespace jaxgrad::cpu

#endif
