#include "model/comfy_layers.h"

#include <ATen/ceil_div.h>
#include <gesso/error.h>

#include <bit>

#include "files/safetensors.h"
#include "model/comfy_packings.h"
#include "util/json.h"

namespace gesso {
namespace {

constexpr std::string_view denoiser_prefix = "model.diffusion_model.";

bool ends_with_any(const std::string& name, std::initializer_list<const char*> suffixes) {
  return std::ranges::any_of(suffixes, [&](const char* suffix) { return name.ends_with(suffix); });
}

bool is_about_a_weight(const std::string& name) {
  return ends_with_any(name, {".scale_weight", ".weight_scale", ".weight_scale_2", ".pre_quant_scale", ".scale_input",
                              ".input_scale", ".comfy_quant", "scaled_fp8"});
}

class Layers {
 public:
  Layers(const TensorMap& stored, const Metadata& metadata, std::string where)
      : stored_(stored), where_(std::move(where)) {
    if (const auto header = metadata.find("_quantization_metadata"); header != metadata.end()) {
      const auto layers = parse(header->second).at("layers");
      for (const auto& [layer, description] : layers.items()) describe(layer, description);
    }
    for (const auto& [name, tensor] : stored) {
      if (name.find(".quant_state") != std::string::npos || name.ends_with(".absmax")) refuse("NF4", name);
      if (name.ends_with(".qweight")) refuse("SVDQuant, GPTQ or AWQ", name);
      if (name.ends_with(".weight_scale_inv")) refuse("fp8 in blocks", name);
      if (name.ends_with(".comfy_quant")) describe(name.substr(0, name.rfind('.')), parse(bytes_of(tensor)));
    }
  }

  FileTensor open(const std::string& name, const Tensor& weight) {
    const std::string layer = name.ends_with(".weight") ? name.substr(0, name.rfind('.')) : "";
    const Tensor scale =
        find(layer, "weight_scale").defined() ? find(layer, "weight_scale") : find(layer, "scale_weight");
    const auto described = described_.find(layer);
    if (described != described_.end()) return open_described(layer, weight, scale, described->second);
    if (find(layer, "weight_scale_2").defined()) refuse("NVFP4 without ComfyUI's description", name);
    if (scale.defined() && scale.numel() != 1) refuse("rows or blocks with their own scales", name);
    if (at::isFloat8Type(weight.scalar_type()) && weight.dim() > 0 && weight.numel() > 0)
      return open_eight_bit(layer, weight, scale, 0);
    FileTensor tensor = FileTensor::plain(weight);
    if (!scale.defined() || !weight.is_floating_point()) return tensor;
    return tensor.with_values(tensor.shape, [scale](const Tensor& x) { return x.to(at::kFloat) * scale.item(); });
  }

 private:
  struct Description {
    std::string format;
    int64_t group = 0;  ///< of the rotation, if there is one
  };

  [[noreturn]] void refuse(std::string_view format, const std::string& name) const {
    fail(where_, " is quantised as ", format, " (see ", name, "), which Gesso does not read. Use the model's fp32, ",
         "fp16, bf16 or fp8 file, a GGUF, or ComfyUI's NVFP4 or int8 file.");
  }

  void require(bool fits, const std::string& layer) const {
    if (!fits)
      fail(where_, " is damaged: the tensors of ", layer, " do not suit its quantised format. Download it again.");
  }

  nlohmann::json parse(std::string_view text) const { return parse_json<nlohmann::json>(text, where_); }

  Tensor find(const std::string& layer, const char* suffix) const {
    const auto entry = layer.empty() ? stored_.end() : stored_.find(concat(layer, ".", suffix));
    return entry == stored_.end() ? Tensor() : entry->second;
  }

  /// A header may name its layers with or without the prefix that their tensors have.
  void describe(std::string layer, nlohmann::json description) {
    const std::string bare = layer.starts_with(denoiser_prefix) ? layer.substr(denoiser_prefix.size()) : layer;
    for (const std::string_view prefix : {std::string_view(), std::string_view("diffusion_model."), denoiser_prefix}) {
      if (!find(layer, "weight").defined()) layer = concat(prefix, bare);
    }
    if (description.is_string()) description = {{"format", description}};
    auto keys = description.value("params", nlohmann::json::object());
    keys.update(description);
    const std::string format = keys.value("format", "a format without a name");
    const bool rotated = keys.value("convrot", false);
    if (format != "int8_tensorwise" &&
        (rotated || (format != "nvfp4" && format != "float8_e4m3fn" && format != "float8_e5m2")))
      refuse(concat(format, rotated ? " with convrot" : ""), layer);
    const int64_t group = rotated ? keys.value("convrot_groupsize", int64_t{256}) : 0;
    const auto bits = static_cast<uint64_t>(group);
    if (rotated && (group < 4 || group > 4096 || !std::has_single_bit(bits) || std::countr_zero(bits) % 2 != 0))
      refuse(concat("int8 rotated in groups of ", group), layer);
    described_[layer] = {.format = format, .group = group};
  }

  FileTensor open_described(const std::string& layer, const Tensor& weight, const Tensor& scale,
                            const Description& description) {
    require(weight.dim() >= 2 && weight.numel() > 0, layer);
    if (description.format == "nvfp4") return open_nvfp4(layer, weight, scale);
    const bool is_int8 = description.format == "int8_tensorwise";
    const at::ScalarType code =
        is_int8 ? at::kChar : (description.format == "float8_e5m2" ? at::kFloat8_e5m2 : at::kFloat8_e4m3fn);
    const bool as_bytes = !is_int8 && weight.scalar_type() == at::kByte;
    require((as_bytes || weight.scalar_type() == code) && (!is_int8 || scale.defined()), layer);
    return open_eight_bit(layer, weight.view(code), scale, description.group);
  }

  FileTensor open_eight_bit(const std::string& layer, const Tensor& weight, const Tensor& scale, int64_t group) {
    const Tensor bytes = weight.view(at::kByte).view({weight.dim() == 1 ? 1 : weight.size(0), -1});
    const int64_t rows = bytes.size(0);
    const int64_t columns = bytes.size(1);
    require((!scale.defined() || is_factors(scale, rows)) && (group == 0 || columns % group == 0), layer);
    const auto packing = shared(
        layer,
        group > 0 ? rotated_packing(columns, group) : eight_bit_packing(weight.scalar_type(), columns, scale.defined()),
        columns, group);
    const auto read = [=] { return Stored{bytes, scale.defined() ? factor_bytes(scale, rows) : Tensor()}; };
    return FileTensor::packed(weight.sizes().vec(), packing, read, bytes);
  }

  FileTensor open_nvfp4(const std::string& layer, const Tensor& codes, const Tensor& tiles) {
    const Tensor factor = find(layer, "weight_scale_2");
    const int64_t rows = codes.size(0);
    const int64_t blocks = codes.size(1) / 8;
    require(codes.dim() == 2 && codes.scalar_type() == at::kByte && codes.size(1) % 8 == 0 && factor.defined() &&
                is_factors(factor, 1) && tiles.defined() && tiles.element_size() == 1 &&
                tiles.numel() == at::round_up<int64_t>(rows, 128) * at::round_up<int64_t>(blocks, 4),
            layer);
    const auto read = [=] {
      return Stored{codes,
                    at::cat({factor_bytes(factor, rows), untiled_scales(tiles.view(at::kByte), rows, blocks)}, 1)};
    };
    const int64_t columns = 16 * blocks;
    FileTensor tensor =
        FileTensor::packed({rows, columns}, shared(layer, nvfp4_packing(columns), columns), read, codes);
    tensor.padded_to = 16;
    return tensor;
  }

  static bool is_factors(const Tensor& scale, int64_t rows) {
    return scale.is_floating_point() && (scale.numel() == 1 || (scale.numel() == rows && scale.size(0) == rows));
  }

  static Tensor factor_bytes(const Tensor& scale, int64_t rows) {
    return at::empty({rows, 1}).copy_(scale.reshape({-1, 1})).view(at::kByte);
  }

  /// Layers that are packed alike share one object, by which it is known that their rows can be stacked.
  std::shared_ptr<const Packing> shared(const std::string& layer, const Packing& packing, int64_t columns,
                                        int64_t group = 0) {
    if (const Tensor factors = find(layer, "pre_quant_scale"); factors.defined()) {
      require(factors.is_floating_point() && factors.numel() == columns, layer);
      return std::make_shared<const Packing>(with_column_factors(packing, factors));
    }
    const std::string key = concat(packing.name, ' ', columns, ' ', packing.scale_bytes, ' ', group);
    return packings_.try_emplace(key, std::make_shared<const Packing>(packing)).first->second;
  }

  const TensorMap& stored_;
  std::string where_;
  std::map<std::string, Description> described_;
  std::map<std::string, std::shared_ptr<const Packing>> packings_;
};

}  // namespace

FileTensors join_quantised_layers(const TensorMap& stored, const Metadata& metadata, const std::string& where) {
  try {
    Layers layers(stored, metadata, where);
    FileTensors tensors;
    for (const auto& [name, tensor] : stored) {
      if (!is_about_a_weight(name)) tensors[name] = layers.open(name, tensor);
    }
    return tensors;
  } catch (const Json::exception& error) {
    fail(where, " is damaged: the description of its quantised layers does not parse (", error.what(),
         "). Download it again.");
  }
}

}  // namespace gesso
