#include "data/png_metadata.h"

#include <boost/endian/conversion.hpp>
#include <zlib.h>

#include <algorithm>
#include <fstream>
#include <map>

#include "util/text.h"

namespace gesso {
namespace {

using namespace std::string_view_literals;

constexpr std::string_view signature = "\x89PNG\r\n\x1a\n";
constexpr size_t end_of_header = signature.size() + 25;  // IHDR always comes first
/// After the keyword of an iTXt chunk: not compressed, in no particular language.
constexpr std::string_view plain_utf8 = "\0\0\0\0\0"sv;
constexpr std::string_view own_keyword = "gesso";
constexpr int64_t most_chunks = 64, most_chunk_bytes = 16 << 20;

std::string big_endian(size_t number) {
  std::string bytes(4, '\0');
  boost::endian::store_big_u32(reinterpret_cast<unsigned char*>(bytes.data()), static_cast<uint32_t>(number));
  return bytes;
}

std::string chunk(std::string_view type, const std::string& contents) {
  const std::string named = concat(type, contents);
  return concat(big_endian(contents.size()), named,
                big_endian(crc32_z(0, reinterpret_cast<const Bytef*>(named.data()), named.size())));
}

/// Some readers know only tEXt, which cannot hold UTF-8.
std::string parameters_chunk(std::string text) {
  std::ranges::replace(text, '\0', ' ');
  const bool is_ascii = std::ranges::all_of(text, [](unsigned char letter) { return letter < 0x80; });
  return chunk(is_ascii ? "tEXt" : "iTXt", concat("parameters", is_ascii ? "\0"sv : plain_utf8, text));
}

/// That form has no escapes, and readers end a prompt at these words. An invisible word joiner hides them.
std::string as_prompt(std::string text) {
  for (const std::string_view marker : {"Negative prompt:", "Steps:"}) {
    for (size_t at = text.find(marker); at != std::string::npos; at = text.find(marker, at + marker.size()))
      text.insert(at + marker.size() - 1, "\u2060");
  }
  return text;
}

std::string as_value(const std::string& text) {
  return text.empty() || text.find_first_of(",:\"\n\r") != std::string::npos ? to_text(text) : text;
}

/// In its shortest form, and whole numbers without a point.
std::string as_number(const Json& number) {
  const std::string text = to_text(number);
  return text.ends_with(".0") ? text.substr(0, text.size() - 2) : text;
}

std::string forge_name(std::string sampler) {
  const std::map<std::string, std::string> spelled{
      {"euler", "Euler"}, {"euler_a", "Euler a"}, {"dpmpp_2m", "DPM++ 2M"}};
  if (spelled.contains(sampler)) return spelled.at(sampler);
  std::ranges::transform(sampler, sampler.begin(), [](unsigned char letter) { return std::toupper(letter); });
  return sampler;
}

std::string parameters_of(const Json& sample) {
  std::string text = as_prompt(sample.at("prompt"));
  if (const std::string negative = sample.value("negative_prompt", ""); !negative.empty())
    text += "\nNegative prompt: " + as_prompt(negative);
  text += concat("\nSteps: ", sample.at("steps"), ", Sampler: ", as_value(forge_name(sample.at("sampler"))),
                 sample.contains("distilled") ? ", CFG scale: 1, Distilled CFG Scale: " : ", CFG scale: ",
                 as_number(sample.at("cfg")), ", Seed: ", sample.at("seed"), ", Size: ", sample.at("width"), "x",
                 sample.at("height"), ", Model: ", as_value(sample.at("model")), ", RNG: CPU");
  for (const auto& [key, label] :
       {std::pair("adapters", "Adapters"), {"embeddings", "Embeddings"}, {"controlnets", "ControlNets"}}) {
    std::vector<std::string> used;
    for (const Json& one : sample.value(key, Json::array())) {
      used.push_back(one.at("name"));
      if (one.contains("strength")) used.back() += ": " + as_number(one["strength"]);
    }
    if (!used.empty()) text += concat(", ", label, ": ", as_value(join(used)));
  }
  if (sample.contains("step")) text += concat(", Training step: ", sample["step"]);
  return text;
}

}  // namespace

std::string with_metadata(std::string png, const Json& metadata) {
  const std::string text = to_text(metadata);  // and so in UTF-8, whatever the command line held
  png.insert(end_of_header,
             parameters_chunk(parameters_of(Json::parse(text))) + chunk("iTXt", concat(own_keyword, plain_utf8, text)));
  return png;
}

Json png_metadata(const fs::path& file) {
  if (std::error_code absent; !fs::is_regular_file(file, absent)) return Json::object();
  std::ifstream input(file, std::ios::binary);
  const auto read = [&](int64_t count) {
    std::string bytes(count, '\0');
    input.read(bytes.data(), count);
    return bytes;
  };
  if (read(signature.size()) != signature) return Json::object();
  const std::string start = concat(own_keyword, plain_utf8);
  for (int64_t seen = 0; seen < most_chunks; ++seen) {
    const std::string head = read(8);
    const int64_t size = boost::endian::load_big_u32(reinterpret_cast<const unsigned char*>(head.data()));
    if (!input || head.ends_with("IDAT")) break;
    const std::streampos next = input.tellg() + std::streamoff(size + 4);
    if (head.ends_with("iTXt") && size > std::ssize(start) && size <= most_chunk_bytes &&
        read(std::ssize(start)) == start) {
      const Json found = parse_json_or_null(read(size - std::ssize(start)));
      return found.is_object() ? found : Json::object();
    }
    input.seekg(next);
  }
  return Json::object();
}

}  // namespace gesso
