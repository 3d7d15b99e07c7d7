// Reads sections out of a 64-bit little-endian ELF file: a library, a program, an object or a cubin.
#pragma once

#include <elf.h>

#include <string>
#include <vector>

#include "binaries/section.h"

namespace fatops::detail {

class ElfFile {
 public:
  static bool recognises(Bytes file) { return file.starts_with("\177ELF\2\1"); }

  explicit ElfFile(Bytes file);

  const Elf64_Ehdr& header() const { return header_; }
  bool is_object() const { return header_.e_type == ET_REL; }

  // Empty if there is none. A linker merges the sections of one name, so two of them are refused.
  Section section(const std::string& name) const;

  // Whether a cubin defines a __global__ function.
  bool has_kernels() const;

  std::vector<std::string> needed_libraries() const;

 private:
  Elf64_Shdr section_header(size_t index) const { return table_.read<Elf64_Shdr>(index * sizeof(Elf64_Shdr)); }
  Bytes contents(const Elf64_Shdr& section) const;

  Bytes file_;
  Elf64_Ehdr header_;
  Bytes table_;
  Bytes names_;
};

}  // namespace fatops::detail
