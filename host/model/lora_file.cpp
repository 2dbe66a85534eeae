#include "model/lora_file.h"

#include "files/safetensors.h"
#include "model/lora.h"
#include "util/text.h"

namespace gesso {
namespace {

/// Hands out the file's matrices, and knows which are left.
class LoraFile {
 public:
  explicit LoraFile(fs::path path) : path_(std::move(path)) {
    const Safetensors file(path_);
    left_ = file.tensors();
    if (const auto entry = file.metadata().find("lora_adapter_metadata"); entry != file.metadata().end()) {
      peft_ = Json::parse(entry->second, nullptr, /*allow_exceptions=*/false);
    }
  }

  /// The update of a whole layer, with its scale in the up matrix. Undefined if the file has none.
  ops::Lora take(const Network& network, const LinearSite& layer) {
    const ops::Lora whole =
        take_pair(kohya_name(network, layer), ".lora_down.weight", ".lora_up.weight", layer.in, layer.out);
    if (whole.down.defined()) return whole;

    // Each part of a fused matrix has its own pair. Stacked, they make one pair of a higher rank.
    Tensors downs;
    Tensors ups;
    int64_t row = 0;
    for (const auto& [path, features] : layer.parts) {
      const ops::Lora part =
          take_pair(network.spec.folder + "." + path, ".lora_A.weight", ".lora_B.weight", layer.in, features);
      if (part.down.defined()) {
        const double scale = peft_scale(network.spec.folder, path, part.down.size(0));
        downs.push_back(part.down);
        ups.push_back(at::constant_pad_nd(part.up * scale, {0, 0, row, layer.out - row - features}));
      }
      row += features;
    }
    return downs.empty() ? ops::Lora() : ops::Lora{.down = at::cat(downs), .up = at::cat(ups, 1)};
  }

  void require_all_taken(const std::string& model) const {
    std::vector<std::string> names;
    for (const auto& [name, tensor] : left_) names.push_back(name);
    if (names.empty()) return;
    fail(path_.string(), " has ", counted(std::ssize(names), "tensor"), " that no layer of ", model, " takes (",
         join_some(names, 3), "). Use a plain LoRA that was made for this model, in kohya's or diffusers' form.");
  }

 private:
  Tensor take_tensor(const std::string& name) {
    const auto entry = left_.extract(name);
    return entry.empty() ? Tensor() : entry.mapped().to(at::kFloat);
  }

  ops::Lora take_pair(const std::string& name, const char* down_suffix, const char* up_suffix, int64_t in,
                      int64_t out) {
    if (!left_.contains(name + down_suffix) || !left_.contains(name + up_suffix)) return {};
    const Tensor down = take_tensor(name + down_suffix);
    const Tensor up = take_tensor(name + up_suffix);
    const Tensor alpha = take_tensor(name + ".alpha");
    if (down.dim() != 2 || down.size(1) != in || up.sizes() != at::IntArrayRef{out, down.size(0)} ||
        (alpha.defined() && alpha.numel() != 1)) {
      fail(path_.string(), ": ", name, " has the shapes ", up.sizes(), " and ", down.sizes(), ", but that layer is [",
           out, ", ", in, "]. Use the model that this LoRA was made for.");
    }
    return {.down = down, .up = alpha.defined() ? up * (alpha.item<double>() / static_cast<double>(down.size(0))) : up};
  }

  /// diffusers keeps alpha in the header, as PEFT's config with the folder before each key.
  double peft_scale(const std::string& folder, const std::string& path, int64_t rank) const {
    if (!peft_.contains(folder + ".lora_alpha")) return 1;
    double alpha = peft_[folder + ".lora_alpha"];
    const Json patterns = peft_.value(folder + ".alpha_pattern", Json::object());
    for (const auto& [suffix, value] : patterns.items()) {
      if (("." + path).ends_with("." + suffix)) alpha = value;
    }
    const auto size = static_cast<double>(rank);
    return alpha / (peft_.value(folder + ".use_rslora", false) ? std::sqrt(size) : size);
  }

  fs::path path_;
  TensorMap left_;
  Json peft_;
};

}  // namespace

void apply_lora_file(const Pipeline& pipeline, const fs::path& file, double strength, at::Device device) {
  LoraFile source(file);
  for (const auto& network : pipeline.networks()) {
    for (const auto& layer : network->linears) {
      const ops::Lora lora = source.take(*network, *layer);
      if (lora.down.defined())
        layer->lora = {.down = lora.down.to(device), .up = lora.up.to(device), .scale = strength};
    }
  }
  source.require_all_taken(pipeline.info().name);
}

}  // namespace gesso
