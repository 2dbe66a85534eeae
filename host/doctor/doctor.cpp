#include "doctor/doctor.h"

#include <dlfcn.h>
#include <gesso/error.h>
#include <gesso/version.h>
#include <sys/sysinfo.h>
#include <sys/utsname.h>

#include <fstream>
#include <thread>

#include "files/disk_space.h"
#include "memory/device.h"
#include "memory/driver.h"
#include "plugins/catalog.h"
#include "util/system.h"
#include "util/text.h"

namespace gesso::doctor {
namespace {

constexpr int64_t gibibyte = int64_t{1} << 30;

/// From the libraries that LibTorch has loaded.
template <class Function>
Function* loaded(const char* name) {
  return reinterpret_cast<Function*>(dlsym(RTLD_DEFAULT, name));
}

/// That of the LibTorch that is running, which may not be the one that was built against. Empty if it does not say.
std::string running_libtorch_version() {
  const fs::path libraries = folder_of_loaded("libtorch_cpu.so");
  if (libraries.empty()) return "";
  std::ifstream source(libraries.parent_path() / "version.py");
  for (std::string line; std::getline(source, line);) {
    if (const auto words = split(line, " '\"+"); words.size() > 2 && words[0] == "__version__") return words[2];
  }
  return "";
}

Finding against(const std::string& name, const std::string& found, bool suits, const std::string& wanted) {
  if (suits) return {concat(name, " ", found)};
  return {concat(name, " ", found, " is loaded, but ", wanted,
                 " is needed. Take other installs out of LD_LIBRARY_PATH, or build Gesso again with ./dev build"),
          Finding::failure};
}

Finding disk(const fs::path& folder) {
  const auto free = free_bytes(folder);
  const std::string start =
      concat(folder.string(), ": ", free ? format_bytes(*free) + " free" : "its free space is not known");
  const std::string path = fs::weakly_canonical(folder).string() + "/";
  if (under_wsl() && path.starts_with("/mnt/") && path.find('/', 5) == 6)
    return {start + ", on a Windows drive, which WSL2 reads and writes slowly. Move it under your Linux home",
            Finding::warning};
  if (free && *free < 10 * gibibyte)
    return {start + ". Free some, or use another disk; `gesso plan` shows what a run needs", Finding::warning};
  return {start};
}

}  // namespace

Section libraries() {
  Section section{"Versions", {{"Gesso " GESSO_VERSION ", SDK " GESSO_SDK_VERSION}}};
  const std::string torch = running_libtorch_version();
  section.findings.push_back(against("LibTorch", torch.empty() ? GESSO_LIBTORCH_VERSION : torch,
                                     torch.empty() || torch == GESSO_LIBTORCH_VERSION, GESSO_LIBTORCH_VERSION));
  const std::string cuda = GESSO_CUDA_MAJOR;
  if (auto* ask = loaded<size_t()>("cudnnGetCudartVersion")) {
    const auto runtime = static_cast<int>(ask());
    const size_t version = loaded<size_t()>("cudnnGetVersion")();
    const auto needed = static_cast<size_t>(at::detail::getCUDAHooks().versionCuDNN());
    const auto name = [](size_t number) { return concat(number / 10000, ".", number / 100 % 100); };
    section.findings.push_back(
        {"CUDA " + driver::version_text(static_cast<int>(at::detail::getCUDAHooks().versionCUDART()))});
    section.findings.push_back(
        against("cuDNN", concat(name(version), " for CUDA ", runtime / 1000),
                version / 10000 == needed / 10000 && version / 100 >= needed / 100 && concat(runtime / 1000) == cuda,
                concat(name(needed), " for CUDA ", cuda)));
  } else {
    section.findings.push_back({"This LibTorch has no CUDA"});
  }
  if (int version = 0; auto* ask = loaded<int(int*)>("ncclGetVersion")) {
    ask(&version);
    section.findings.push_back(against("NCCL", concat(version / 10000, ".", version / 100 % 100, ".", version % 100),
                                       version / 10000 == 2, "version 2"));
  }
  return section;
}

Section gpus() {
  Section section{"GPUs"};
  if (gpu_count() == 0) {
    const std::string fault = driver::why_unusable();
    section.findings.push_back(fault.empty() ? Finding{"None is visible, so runs use the CPU"}
                                             : Finding{"There is one, but " + fault, Finding::failure});
  }
  for (int index = 0; index < gpu_count(); ++index) {
    try {
      const driver::Gpu gpu = driver::describe(index);
      section.findings.push_back({concat("cuda:", index, " ", gpu.name, ", compute capability ", gpu.capability / 10.0,
                                         ", driver for CUDA ", driver::version_text(gpu.driver_version))});
      if (const std::string fault = driver::why_unsuited(gpu); !fault.empty())
        section.findings.push_back({fault, Finding::failure});
    } catch (const Error& error) {
      section.findings.push_back({error.what(), Finding::failure});
    }
  }
  return section;
}

Section plugins(Catalog& catalog) {
  Section section{"Plugins"};
  for (const Plugin& plugin : catalog.plugins()) {
    section.findings.push_back(plugin.note.fault.empty() ? Finding{concat(plugin.note.name, " ", plugin.note.version,
                                                                          ", ", plugin.file.string())}
                                                         : Finding{plugin.refusal(), Finding::failure});
  }
  return section;
}

Section machine(const std::vector<fs::path>& folders) {
  utsname system{};
  uname(&system);
  struct sysinfo memory = {};
  sysinfo(&memory);
  const auto total = static_cast<int64_t>(memory.totalram * memory.mem_unit);
  Section section{
      "Machine",
      {{concat(system.sysname, " ", system.release, ", ", counted(std::thread::hardware_concurrency(), "core"))},
       {concat("Memory: ", format_bytes(total), ", of which a run may use ", format_bytes(usable_host_bytes()))}}};
  if (under_wsl()) {
    section.findings.push_back({concat("WSL2 caps that at ", format_bytes(total),
                                       ", by default half of the machine's. For more, set memory= under [wsl2] in "
                                       "%UserProfile%\\.wslconfig, and run `wsl --shutdown`"),
                                total < 32 * gibibyte ? Finding::warning : Finding::fine});
  }
  for (const fs::path& folder : folders) section.findings.push_back(disk(folder));
  return section;
}

std::string text(const std::vector<Section>& sections) {
  constexpr std::array marks{"", "warning", "FAILED"};
  std::ostringstream out;
  for (const Section& section : sections) {
    out << section.title << '\n';
    for (const Finding& finding : section.findings)
      out << "  " << marks.at(finding.level) << (finding.level != Finding::fine ? ": " : "") << finding.text << '\n';
  }
  return without_secrets(out.str());
}

}  // namespace gesso::doctor
