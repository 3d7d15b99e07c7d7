#include "binaries/elf_file.h"

#include <climits>

namespace fatops::detail {
namespace {

constexpr unsigned char kKernelSymbol = 0x10;  // In st_other.
constexpr size_t kMaxNeededLibraries = 4096;

}  // namespace

ElfFile::ElfFile(Bytes file) : file_(file), header_(file.read<Elf64_Ehdr>(0)) {
  if (header_.e_shoff == 0) reject("an ELF file must have a section table, got one that was stripped of it");
  if (header_.e_shentsize != sizeof(Elf64_Shdr)) {
    reject("an ELF section header must have ", sizeof(Elf64_Shdr), " bytes, got ", header_.e_shentsize);
  }
  // Numbers beyond 16 bits are kept in the first section header.
  const auto first = file.read<Elf64_Shdr>(header_.e_shoff);
  const size_t count = header_.e_shnum != 0 ? header_.e_shnum : static_cast<uint32_t>(first.sh_size);
  table_ = file.slice(header_.e_shoff, count * sizeof(Elf64_Shdr));
  names_ = contents(section_header(header_.e_shstrndx != SHN_XINDEX ? header_.e_shstrndx : first.sh_link));
}

Bytes ElfFile::contents(const Elf64_Shdr& section) const {
  return section.sh_type == SHT_NOBITS ? Bytes{} : file_.slice(section.sh_offset, section.sh_size);
}

Section ElfFile::section(const std::string& name) const {
  Section found;
  for (size_t index = 0; index < table_.size / sizeof(Elf64_Shdr); ++index) {
    const Elf64_Shdr candidate = section_header(index);
    if (!names_.from(candidate.sh_name).starts_with({name.c_str(), name.size() + 1})) continue;
    if (found.bytes.size > 0) reject("an ELF file must have one ", name, " section, got several");
    found = {contents(candidate), candidate.sh_addr};
  }
  return found;
}

bool ElfFile::has_kernels() const {
  for (Bytes symbols = section(".symtab").bytes; symbols.size > 0;) {
    const auto symbol = symbols.take(sizeof(Elf64_Sym)).read<Elf64_Sym>(0);
    const bool defined_function = ELF64_ST_TYPE(symbol.st_info) == STT_FUNC && symbol.st_shndx != SHN_UNDEF;
    if (defined_function && (symbol.st_other & kKernelSymbol) != 0) return true;
  }
  return false;
}

std::vector<std::string> ElfFile::needed_libraries() const {
  std::vector<std::string> libraries;
  const Bytes strings = section(".dynstr").bytes;
  for (Bytes entries = section(".dynamic").bytes; entries.size >= sizeof(Elf64_Dyn);) {
    const auto entry = entries.take(sizeof(Elf64_Dyn)).read<Elf64_Dyn>(0);
    if (entry.d_tag == DT_NULL) break;
    if (entry.d_tag != DT_NEEDED) continue;
    if (libraries.size() == kMaxNeededLibraries) {
      reject("an ELF file may need at most ", kMaxNeededLibraries, " libraries, got more");
    }
    const std::string_view name = strings.from(entry.d_un.d_val).chars().substr(0, PATH_MAX);
    libraries.emplace_back(name.substr(0, name.find('\0')));
  }
  return libraries;
}

}  // namespace fatops::detail
