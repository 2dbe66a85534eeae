#include <gesso/error.h>
#include <gesso/model_files.h>

#include <algorithm>

namespace gesso {

bool StoredTensors::has_under(const std::string& start) const {
  const auto first = shapes.lower_bound(start);
  return first != shapes.end() && first->first.starts_with(start);
}

int64_t StoredTensors::count(const std::string& start) const {
  int64_t found = 0;
  while (has_under(concat(start, found, "."))) ++found;
  return found;
}

int64_t StoredTensors::size(const std::string& name, size_t axis) const {
  const auto entry = shapes.find(name);
  if (entry == shapes.end() || axis >= entry->second.size() || entry->second[axis] == 0) {
    fail(files.at(0).string(), " has no usable ", prefix, name, ", so it is not the part that it was taken for. ",
         "Check which file each key under [model] names.");
  }
  return entry->second[axis];
}

StoredTensors StoredTensors::under(const std::string& start) const {
  StoredTensors inner{.files = files, .prefix = prefix + start, .metadata = metadata};
  for (const auto& [name, shape] : shapes) {
    if (name.starts_with(start)) inner.shapes[name.substr(start.size())] = shape;
  }
  return inner;
}

StoredTensors StoredTensors::without(const std::vector<std::string>& starts) const {
  StoredTensors rest = *this;
  std::erase_if(rest.shapes, [&](const auto& entry) {
    return std::ranges::any_of(starts, [&](const std::string& start) { return entry.first.starts_with(start); });
  });
  return rest;
}

}  // namespace gesso
