#include "plugins/note.h"

#include <elf.h>
#include <gesso/plugin.h>

#include <cstring>
#include <map>

#include "files/mapped_file.h"

namespace gesso {
namespace {

const std::string none_ran = " None of its code ran. ";

[[noreturn]] void damaged(std::string_view why) {
  fail("it is damaged (", why, ").", none_ran, "Copy or build it again.");
}

std::string_view part(std::string_view bytes, uint64_t offset, uint64_t size) {
  if (offset > bytes.size() || size > bytes.size() - offset) damaged("it is shorter than its headers say");
  return bytes.substr(offset, size);
}

template <class T>
T read(std::string_view bytes, uint64_t offset) {
  T value;
  std::memcpy(&value, part(bytes, offset, sizeof value).data(), sizeof value);
  return value;
}

/// The text of Gesso's note among those of a segment, or nothing.
std::string_view find_note(std::string_view notes, uint64_t alignment) {
  const auto aligned = [&](uint64_t offset) { return (offset + alignment - 1) / alignment * alignment; };
  for (uint64_t offset = 0; offset + sizeof(Elf64_Nhdr) <= notes.size();) {
    const auto header = read<Elf64_Nhdr>(notes, offset);
    const std::string_view owner = part(notes, offset + sizeof header, header.n_namesz);
    const uint64_t start = aligned(offset + sizeof header + header.n_namesz);
    const std::string_view text = part(notes, start, header.n_descsz);
    if (owner == std::string_view("Gesso\0", 6)) return text.substr(0, text.find('\0'));
    offset = aligned(start + header.n_descsz);
  }
  return {};
}

/// Also checks that the whole library is there: the loader would crash on a truncated one.
std::map<std::string, std::string> note_fields(std::string_view bytes) {
  if (!bytes.starts_with(ELFMAG)) damaged("it is not a shared library");
  const auto elf = read<Elf64_Ehdr>(bytes, 0);
  if (elf.e_ident[EI_CLASS] != ELFCLASS64 || elf.e_type != ET_DYN) damaged("it is not a 64-bit shared library");
  part(bytes, elf.e_shoff, uint64_t{elf.e_shnum} * elf.e_shentsize);

  std::string_view text;
  const std::string_view segments = part(bytes, elf.e_phoff, elf.e_phnum * sizeof(Elf64_Phdr));
  for (uint64_t offset = 0; offset < segments.size(); offset += sizeof(Elf64_Phdr)) {
    const auto segment = read<Elf64_Phdr>(segments, offset);
    const std::string_view contents = part(bytes, segment.p_offset, segment.p_filesz);
    if (segment.p_type == PT_NOTE && text.empty()) text = find_note(contents, segment.p_align == 8 ? 8 : 4);
  }
  if (text.empty())
    fail("it is not a Gesso plugin (it has no version note).", none_ran, "Define its entry with GESSO_PLUGIN.");

  std::map<std::string, std::string> fields;
  std::istringstream lines{std::string(text)};
  for (std::string key; std::getline(lines, key, '=');) std::getline(lines, fields[key]);
  return fields;
}

/// A plugin may be older than the host within one major version, and never newer.
bool sdk_suits(const std::string& version) {
  const auto parse = [](const std::string& text) {
    std::pair<int, int> number{-1, -1};
    char dot = 0;
    std::istringstream(text) >> number.first >> dot >> number.second;
    return number;
  };
  const auto ours = parse(GESSO_SDK_VERSION);
  return parse(version).first == ours.first && parse(version).second <= ours.second;
}

}  // namespace

PluginNote parse_plugin_note(std::string_view bytes, const std::string& name) {
  PluginNote note{.name = name};
  try {
    auto fields = note_fields(bytes);
    note.name = fields["name"];
    note.version = fields["version"];
    std::istringstream components(fields["components"]);
    for (std::string component; components >> component;) note.components.push_back(component);

    const auto require = [&](bool suits, std::string_view what, const std::string& theirs, std::string_view ours) {
      if (!suits) fail("built for ", what, " ", theirs, ", but this Gesso uses ", ours, ".", none_ran, "Rebuild it.");
    };
    require(sdk_suits(fields["sdk"]), "SDK", fields["sdk"], GESSO_SDK_VERSION);
    require(fields["libtorch"] == GESSO_LIBTORCH_VERSION, "LibTorch", fields["libtorch"], GESSO_LIBTORCH_VERSION);
    require(fields["cuda"] == GESSO_CUDA_MAJOR, "CUDA", fields["cuda"], GESSO_CUDA_MAJOR);
    require(fields["abi"] == GESSO_CXX_ABI, "the C++ library", fields["abi"], GESSO_CXX_ABI);
  } catch (const Error& error) {
    note.fault = error.what();
  }
  return note;
}

PluginNote read_plugin_note(const fs::path& file) {
  try {
    return parse_plugin_note(MappedFile(file).bytes(), file.stem());
  } catch (const Error& error) {
    return {.name = file.stem(), .fault = error.what()};
  }
}

}  // namespace gesso
