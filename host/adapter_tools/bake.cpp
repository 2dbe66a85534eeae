#include <gesso/log.h>

#include <set>

#include "adapter_tools/metadata.h"
#include "adapter_tools/weight_changes.h"
#include "config/components.h"
#include "files/atomic_write.h"
#include "files/changes.h"
#include "files/disk_space.h"
#include "files/gguf_header.h"
#include "model/layouts.h"
#include "trainables/model_export.h"
#include "util/printable.h"
#include "util/progress.h"
#include "util/text.h"

namespace gesso {
namespace {

[[noreturn]] void refuse_quantised(const fs::path& file, const std::string& name, const std::string& format) {
  fail(file.string(), " is quantised (", name, " is ", format, "), and would round an adapter's small changes away. ",
       "Bake into the model's bf16, fp16 or fp32 file, and quantise the result.");
}

Tensor changed(const FileTensor& tensor, const LazyTensor& change, const fs::path& file, const std::string& name) {
  const Tensor stored = tensor.value();
  if (tensor.mapped.defined() && stored.const_data_ptr() != tensor.mapped.const_data_ptr())
    refuse_quantised(file, name, "scaled");
  Tensor sum = at::empty(tensor.shape, tensor.type);
  const Tensor added = change.make().flatten();
  constexpr int64_t at_a_time = 1 << 20;  // adding makes copies in fp32
  for (int64_t first = 0; first < sum.numel(); first += at_a_time) {
    const auto part = [&](const Tensor& all) { return all.view(-1).slice(0, first, first + at_a_time); };
    require_finite(part(sum).copy_(part(stored) + part(added)), name);
  }
  return sum;
}

/// A network's changed tensors, by their whole names in the one file that `stored` is of.
LazyTensors changed_in(const StoredTensors& stored, const Network& network, const LazyTensors& changes) {
  const fs::path& file = stored.files.at(0);
  const FileTensors tensors = open_stored(stored);
  LazyTensors result;
  for (const auto& entry : as_stored(network, stored, changes)) {
    const FileTensor& tensor = tensors.at(entry.first);
    if (!tensor.quantised.empty()) refuse_quantised(file, entry.first, tensor.quantised);
    if (!at::isFloatingType(tensor.type) ||
        c10::multiply_integers(tensor.shape) != c10::multiply_integers(entry.second.shape))
      fail(file.string(), ": ", entry.first, " does not belong to this model. Move that file out of its folder.");
    result[stored.prefix + entry.first] = {.shape = tensor.shape, .type = tensor.type, .make = [=] {
                                             return changed(tensor, entry.second, file, entry.first);
                                           }};
  }
  return result;
}

bool holds_weights(const fs::path& file) {
  static const std::set<std::string> endings{".safetensors", ".bin",  ".ckpt",      ".pt",      ".pth",
                                             ".gguf",        ".onnx", ".onnx_data", ".msgpack", ".h5"};
  return endings.contains(file.extension());
}

std::vector<fs::path> sorted_entries(const fs::path& folder) {
  std::vector<fs::path> entries;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder)) {
    if (!entry.path().filename().string().starts_with('.') && entry.exists()) entries.push_back(entry.path());
  }
  std::ranges::sort(entries);
  return entries;
}

void copy_synced(const fs::path& from, const fs::path& to) {
  write_file(to, [&](const Descriptor& output) {
    MappedFile(from).for_each_part([&](std::string_view part) {
      between_layers();
      output.write(part);
    });
    require_intact_mappings();
  });
}

class Bake {
 public:
  Bake(const std::vector<WeightedFile>& files, const StoredModel& model, Catalog& catalog)
      : files_(files), model_(model), changes_(files, model.skeleton(), adapter_kinds(catalog)) {}

  void into_file(const fs::path& out) {
    const fs::path& file = model_.source().single_file()->files.at(0);
    if (is_gguf(MappedFile(file).bytes())) refuse_quantised(file, "the file", "a GGUF");
    LazyTensors changed;
    for_changed_networks([&](const Network& network, const StoredTensors& stored, const LazyTensors& changes) {
      changed.merge(changed_in(stored, network, changes));
    });
    require_room({file}, out);
    rewrite(file, changed, out);
  }

  /// Every variant of a part is baked, so that none is the base model under the new name.
  void into_folder(const fs::path& out) {
    std::map<fs::path, LazyTensors> changed;
    std::set<fs::path> parts;
    for_changed_networks([&](const Network& network, const StoredTensors& stored, const LazyTensors& changes) {
      for (const fs::path& file : sorted_entries(*parts.insert(stored.files.at(0).parent_path()).first)) {
        if (file.extension() == ".safetensors") changed[file].merge(changed_in(read_headers({file}), network, changes));
      }
    });
    const fs::path root = whole_folder();
    const std::vector<fs::path> files = files_to_keep(root, parts);
    require_room(files, out);
    write_folder(out, [&](const fs::path& temporary) {
      for (const fs::path& file : files) {
        const fs::path copy = temporary / file.lexically_relative(root);
        changed[file].empty() ? copy_synced(file, copy) : rewrite(file, changed[file], copy);
      }
      if (const fs::path index = temporary / "model_index.json"; is_from_hub() && fs::exists(index))
        write_file(index, index_of_parts(std::string(MappedFile(index).bytes()), temporary));
    });
  }

  std::string summary() const { return join(counts_); }

 private:
  void for_changed_networks(
      const std::function<void(const Network&, const StoredTensors&, const LazyTensors&)>& visit) {
    for (const auto& network : model_.skeleton().networks) {
      const LazyTensors changes = changes_.of(*network);
      if (changes.empty()) continue;
      const StoredTensors stored = model_.source().weights(network->spec, /*whole=*/true);
      open_weights(*network, stored);
      visit(*network, stored, changes);
      counts_.push_back(concat(counted(std::ssize(changes), "weight"), " in ", network->spec.folder));
    }
  }

  bool is_from_hub() const { return !model_.source().is_local(""); }

  /// With all that a model on the hub still lacks.
  fs::path whole_folder() const {
    const ModelSource& source = model_.source();
    fs::path root;
    for (const auto& network : model_.skeleton().networks) {
      if (network->spec.role == Role::denoiser || is_from_hub())
        root = source.weights(network->spec, /*whole=*/true).files.at(0).parent_path().parent_path();
    }
    if (is_from_hub()) source.tokenizer_files();
    return root;
  }

  /// Not the other copies of the changed weights: single files beside the parts, and a part's other formats.
  static std::vector<fs::path> files_to_keep(const fs::path& root, const std::set<fs::path>& changed_parts) {
    std::vector<fs::path> files;
    std::vector<std::string> left_out;
    const auto sort_out = [&](const fs::path& file, bool is_stale) {
      is_stale || !fs::is_regular_file(file) ? left_out.push_back(file.lexically_relative(root))
                                             : files.push_back(file);
    };
    for (const fs::path& entry : sorted_entries(root)) {
      if (!fs::is_directory(entry)) {
        sort_out(entry, holds_weights(entry));
        continue;
      }
      for (const fs::path& file : sorted_entries(entry))
        sort_out(file, changed_parts.contains(entry) && holds_weights(file) && file.extension() != ".safetensors");
    }
    if (!left_out.empty())
      log::info(printable(concat("Left out, since they would not have the adapters: ", join_some(left_out, 5))));
    return files;
  }

  static void require_room(const std::vector<fs::path>& files, const fs::path& out) {
    int64_t bytes = 0;
    for (const fs::path& file : files) bytes += static_cast<int64_t>(fs::file_size(file));
    if (const auto room = free_bytes(out); room && *room < bytes) {
      fail(out.string(), " needs ", format_bytes(bytes), ", and its disk has ", format_bytes(*room),
           " free. Make room, or choose another --out.");
    }
  }

  Metadata metadata_of(const Safetensors& model) const {
    std::vector<Metadata> headers{model.metadata()};
    for (const AdapterFile& file : changes_.files()) headers.push_back(file.contents().metadata());
    Metadata metadata = carried_over(model.metadata());
    if (const auto triggers = merged(headers, "").extract("modelspec.trigger_phrase"))
      metadata[triggers.key()] = triggers.mapped();
    std::string& sources = metadata["modelspec.merged_from"];
    sources += concat(sources.empty() ? "" : ", ", names_and_weights(files_));
    return metadata;
  }

  void rewrite(const fs::path& file, LazyTensors tensors, const fs::path& out) const {
    const Safetensors model(file);
    for (const auto& entry : model.tensors()) {
      const Tensor& view = entry.second;
      tensors.try_emplace(entry.first,
                          LazyTensor{.shape = view.sizes().vec(), .type = view.scalar_type(), .make = [view] {
                                       Tensor copy = at::empty_like(view);
                                       copy_from_file(copy, view);
                                       return copy;
                                     }});
    }
    Progress progress("Baking " + printable(file.filename()), 0, std::ssize(tensors));
    for (auto& [name, tensor] : tensors) {
      tensor.make = [&progress, make = tensor.make] {
        between_layers();
        progress.advance();
        return make();
      };
    }
    write_safetensors(out, tensors, metadata_of(model));
  }

  const std::vector<WeightedFile>& files_;
  const StoredModel& model_;
  WeightChanges changes_;
  std::vector<std::string> counts_;
};

}  // namespace

std::string bake_adapters(const std::vector<WeightedFile>& files, const StoredModel& model, const fs::path& out,
                          Catalog& catalog) {
  Bake bake(files, model, catalog);
  model.source().single_file() != nullptr ? bake.into_file(out) : bake.into_folder(out);
  return concat("Wrote ", printable(out), ", with changes to ", bake.summary().empty() ? "nothing" : bake.summary(),
                ".\n");
}

}  // namespace gesso
