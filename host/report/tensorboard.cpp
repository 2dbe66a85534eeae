#include "report/tensorboard.h"

#include <boost/crc.hpp>
#include <boost/endian/conversion.hpp>
#include <gesso/error.h>
#include <protozero/pbf_writer.hpp>

#include <bit>
#include <chrono>
#include <functional>

#include "files/atomic_write.h"

namespace gesso {
namespace {

using protozero::pbf_writer;

/// The fields' numbers in TensorBoard's event.proto and summary.proto.
namespace event {
enum : uint8_t { wall_time = 1, step = 2, file_version = 3, summary = 5, session_log = 7 };
}
namespace value {
enum : uint8_t { tag = 1, simple_value = 2, image = 4 };
}
namespace image {
enum : uint8_t { height = 1, width = 2, colorspace = 3, encoded = 4 };
}
constexpr uint32_t only_field = 1;  // of a summary, and of a session log
constexpr int32_t session_start = 1;
constexpr int32_t rgb = 3;

double now() { return std::chrono::duration<double>(std::chrono::system_clock::now().time_since_epoch()).count(); }

std::string make_event(int64_t step, const std::function<void(pbf_writer&)>& fill) {
  std::string bytes;
  pbf_writer writer(bytes);
  writer.add_double(event::wall_time, now());
  writer.add_int64(event::step, step);
  fill(writer);
  return bytes;
}

std::string bytes_of(auto number) { return {reinterpret_cast<const char*>(&number), sizeof number}; }

/// With its CRC-32C after it, masked as TensorFlow's records have it.
std::string checked(const std::string& bytes) {
  boost::crc_optimal<32, 0x1EDC6F41, 0xFFFFFFFF, 0xFFFFFFFF, true, true> crc;
  crc.process_bytes(bytes.data(), bytes.size());
  return bytes + bytes_of(std::rotr(static_cast<uint32_t>(crc.checksum()), 15) + 0xa282ead8U);
}

}  // namespace

Tensorboard::Tensorboard(const fs::path& folder)
    : file_(folder / concat("events.out.tfevents.", std::fixed, now(), ".gesso")) {
  make_folder(folder);
  append(make_event(0, [](pbf_writer& writer) { writer.add_string(event::file_version, "brain.Event:2"); }));
}

void Tensorboard::append(const std::string& event) const {
  append_to_file(file_, checked(bytes_of(uint64_t{event.size()})) + checked(event));
}

void Tensorboard::restart_at(int64_t step) const {
  append(make_event(
      step, [](pbf_writer& writer) { pbf_writer(writer, event::session_log).add_enum(only_field, session_start); }));
}

void Tensorboard::add_scalars(int64_t step, const std::map<std::string, double>& values) const {
  append(make_event(step, [&](pbf_writer& writer) {
    pbf_writer summary(writer, event::summary);
    for (const auto& [tag, number] : values) {
      pbf_writer entry(summary, only_field);
      entry.add_string(value::tag, tag);
      entry.add_float(value::simple_value, static_cast<float>(number));
    }
  }));
}

void Tensorboard::add_png(int64_t step, const std::string& tag, std::string_view bytes) const {
  constexpr size_t width_offset = 16;
  if (bytes.size() < width_offset + 8) fail("The image for ", tag, " is cut short.");
  const auto* size = reinterpret_cast<const unsigned char*>(bytes.data()) + width_offset;
  append(make_event(step, [&](pbf_writer& writer) {
    pbf_writer summary(writer, event::summary);
    pbf_writer entry(summary, only_field);
    entry.add_string(value::tag, tag);
    pbf_writer png(entry, value::image);
    png.add_int32(image::height, boost::endian::load_big_s32(size + 4));
    png.add_int32(image::width, boost::endian::load_big_s32(size));
    png.add_int32(image::colorspace, rgb);
    png.add_bytes(image::encoded, bytes.data(), bytes.size());
  }));
}

}  // namespace gesso
