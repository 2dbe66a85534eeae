#include "config/check.h"

#include <algorithm>
#include <cmath>

#include "config/other_names.h"
#include "config/quantities.h"
#include "config/schema.h"
#include "util/text.h"

namespace gesso {
namespace {

std::string range(const Option& option) {
  const auto show = [](double bound) { return with_digits(bound, 12); };
  if (std::isfinite(option.max)) {
    return std::isfinite(option.min) ? " from " + show(option.min) + " to " + show(option.max)
                                     : " up to " + show(option.max);
  }
  return std::isfinite(option.min) ? " of at least " + show(option.min) : "";
}

size_t list_length(const Option& option) {
  const auto* list = std::get_if<std::vector<double>>(&option.fallback);
  return list != nullptr ? list->size() : 0;
}

std::string describe_type(const Option& option) {
  switch (option.type) {
    case OptionType::boolean: return "true or false";
    case OptionType::integer: return "a whole number" + range(option);
    case OptionType::number: return "a number" + range(option);
    case OptionType::text: return "text in quotes";
    case OptionType::path: return "a path in quotes";
    case OptionType::numbers:
      return concat("a list of ", list_length(option) > 0 ? concat(list_length(option), " ") : "", "numbers",
                    range(option));
    case OptionType::texts: return "a list of texts in quotes";
    case OptionType::paths: return "a list of paths in quotes";
    case OptionType::interval: return "a number of steps, or text such as \"1 epoch\" or \"250 steps, 1 epoch\"";
    case OptionType::bytes: return "an amount such as \"12GiB\"";
    case OptionType::size: break;
  }
  return "a size such as \"1024x768\"";
}

std::string shown(const Json& given) {
  return given.is_number_float() && !std::isfinite(given.get<double>()) ? concat(given.get<double>()) : to_text(given);
}

/// The value as the option's type, or nothing if it is not valid.
std::optional<Value> convert(const Json& given, const Option& option, const fs::path& folder) {
  const auto in_range = [&](const Json& number) {
    return number.is_number() && std::isfinite(number.get<double>()) && number >= option.min && number <= option.max;
  };
  const auto when = [](bool valid, const auto& make) { return valid ? std::optional<Value>(make()) : std::nullopt; };
  std::string text = given.is_string() ? given.get<std::string>() : to_text(given);
  const auto as_text = [&] { return text; };
  if (given.is_string() && std::ranges::count(option.words, text) > 0) return text;

  switch (option.type) {
    case OptionType::boolean: return when(given.is_boolean(), [&] { return given.get<bool>(); });
    case OptionType::integer: {
      const bool whole = given.is_number_integer() || (given.is_number() && std::fabs(given.get<double>()) < 0x1p53 &&
                                                       std::trunc(given.get<double>()) == given.get<double>());
      return when(whole && in_range(given), [&] { return given.get<int64_t>(); });
    }
    case OptionType::number: return when(in_range(given), [&] { return given.get<double>(); });
    case OptionType::text: return when(given.is_string() && option.words.empty(), as_text);
    case OptionType::path:
      return when(given.is_string() && !text.empty(), [&] { return resolve(folder, text).string(); });
    case OptionType::numbers: {
      const bool fits = given.is_array() && (list_length(option) == 0 || given.size() == list_length(option));
      return when(fits && std::ranges::all_of(given, in_range), [&] { return given.get<std::vector<double>>(); });
    }
    case OptionType::texts:
      if (given.is_string()) return std::vector{text};
      return when(given.is_array() && std::ranges::all_of(given, &Json::is_string),
                  [&] { return given.get<std::vector<std::string>>(); });
    case OptionType::paths: {
      std::vector<std::string> paths;
      for (const Json& entry : given.is_array() ? given : Json::array({given})) {
        if (!entry.is_string() || entry.get<std::string>().empty()) return std::nullopt;
        paths.push_back(resolve(folder, entry.get<std::string>()));
      }
      return paths;
    }
    case OptionType::interval:
      return when(parse_interval(text).has_value(),
                  [&] { return given.is_string() ? Value(text) : given.get<int64_t>(); });
    case OptionType::bytes: return when(parse_bytes(text).has_value(), as_text);
    case OptionType::size: break;
  }
  return when(parse_size(text).has_value(), as_text);
}

Value rising_list(const Table& table, const Option& option) {
  const Json& given = table.values[option.name];
  const std::string key = table.path(option.name);
  if (given.empty() || given.size() > longest_list)
    table.reject(option.name, key, " has ", given.size(), " entries, but should have from 1 to ", longest_list, ".");
  std::vector<double> list;
  for (const Json& entry : given) {
    if (!entry.is_number() || !convert(entry, option, {}))
      table.reject(option.name, key, " has ", shown(entry), ", but each entry should be ", describe_type(option), ".");
    list.push_back(entry);
  }
  std::ranges::sort(list);
  if (const auto twice = std::ranges::adjacent_find(list); twice != list.end()) {
    table.reject(option.name, key, " has ", *twice, " twice. It is not a width and a height: each entry is the side ",
                 "of a square. Give each once.");
  }
  return list.size() == 1 ? Value(static_cast<int64_t>(list[0])) : list;
}

/// A key of that name in another of the host's tables.
std::optional<std::string> elsewhere(const std::string& name) {
  std::vector<std::string> found;
  for (const TableSchema& table : host_schema()) {
    if (std::ranges::count(table.options, name, &Option::name) > 0) found.push_back(table.name + "." + name);
  }
  return found.empty() ? std::nullopt : std::optional(join(found, " or "));
}

/// A name that some trainer has is no misspelling. A pattern takes in misspellings too, and so comes last.
std::string advice_on(const Table& table, const std::string& name, const std::vector<std::string>& known) {
  const bool is_table = table.values[name].is_object();
  const auto other = is_table ? std::nullopt : elsewhere(name);
  const std::string word = name.substr(name.rfind('.') + 1);
  if (!other && !is_table) {
    if (const auto names = named_exactly(word); !names.empty()) return advice_for(names);
  }
  auto guess = nearest(name, known);
  if (guess) guess = table.path(*guess);
  if (other) guess = guess ? *guess + " or " + *other : other;
  if (guess) return "Did you mean " + *guess + "? ";
  const auto names = named_by_pattern(word);
  return names.empty() ? "" : advice_for({names[0]});
}

}  // namespace

Table Table::child(const std::string& name) const {
  const Json child = values.value(name, Json::object());
  if (!child.is_object())
    reject(name, path(name), " is ", to_text(child), ", but should be a table. Start it with [", path(name), "].");
  return {.document = document, .key = path(name), .values = child};
}

std::vector<Table> Table::children(const std::string& name) const {
  const Json list = values.value(name, Json::array());
  if (!list.is_array() || !std::ranges::all_of(list, &Json::is_object))
    reject(name, path(name), " is ", to_text(list), ", but should be tables. Start each with [[", path(name), "]].");
  std::vector<Table> all;
  for (const Json& entry : list) all.push_back({document, concat(path(name), ".", all.size()), entry});
  return all;
}

void Table::allow_only(const std::vector<std::string>& known) const {
  for (const auto& [name, value] : values.items()) {
    if (std::ranges::count(known, name) > 0) continue;
    reject(name, "unknown key ", path(name), ". ", advice_on(*this, name, known), "The keys here are: ", join(known),
           ".");
  }
}

Value Table::value(const Option& option) const {
  if (!values.contains(option.name)) return option.fallback;
  Json given = values[option.name];
  const bool textual = option.type == OptionType::text || option.type == OptionType::path;
  if (const auto typed = document.typed(path(option.name)); typed && textual && !given.is_string()) given = *typed;

  const std::string table = key.substr(0, key.find('.'));
  if (given.is_array() && takes_list(table, option)) return rising_list(*this, option);
  const auto converted = convert(given, option, document.folder());
  if (!converted)
    reject(option.name, path(option.name), " is ", shown(given), ", but should be ", describe(option, table), ".");
  return *converted;
}

Options Table::check(const std::vector<Option>& options) const {
  std::vector<std::string> names;
  std::ranges::transform(options, std::back_inserter(names), &Option::name);
  // An option such as "ema.decay" is a key of a subtable.
  Table flat = *this;
  for (const auto& [name, inner] : values.items()) {
    const std::string start = name + ".";
    if (std::ranges::none_of(names, [&](const std::string& known) { return known.starts_with(start); })) continue;
    flat.values.erase(name);
    const Table subtable = child(name);
    for (const auto& [inner_name, value] : subtable.values.items()) flat.values[start + inner_name] = value;
  }
  flat.allow_only(names);
  Options checked;
  for (const Option& option : options) checked.set(option.name, flat.value(option));
  return checked;
}

void Table::allow_one_of(const std::string& first, const std::string& second) const {
  if (!values.contains(first) || !values.contains(second)) return;
  reject(second, path(first), " and ", path(second), " are both set (", to_text(values[first]), " and ",
         to_text(values[second]), "). Keep one.");
}

bool takes_list(const std::string& table, const Option& option) {
  return table == "data" && option.name == "resolution";
}

std::string describe(const Option& option, const std::string& table) {
  std::string type = describe_type(option) + (takes_list(table, option) ? ", a list of those in [brackets]" : "");
  if (option.words.empty()) return type;
  const std::string words = "\"" + join(option.words, "\", \"") + "\"";
  return option.type == OptionType::text ? "one of " + words : type + ", or " + words;
}

Json settings_of(const Options& options, const std::vector<Option>& order) {
  Json settings = Json::object();
  const auto add = [&](const std::string& name) {
    Json value = to_json(options.values().at(name));
    const auto option = std::ranges::find(order, name, &Option::name);
    if (value.is_array() && option != order.end() && option->type == OptionType::integer)
      value = value.get<std::vector<int64_t>>();
    const size_t dot = name.find('.');
    if (!value.is_null())
      (dot == std::string::npos ? settings[name] : settings[name.substr(0, dot)][name.substr(dot + 1)]) = value;
  };
  for (const Option& option : order) add(option.name);
  for (const auto& [name, value] : options.values()) add(name);
  return settings;
}

std::vector<fs::path> given_paths(const Options& options, const std::string& name) {
  const auto paths = given<std::vector<std::string>>(options, name).value_or(std::vector<std::string>());
  return {paths.begin(), paths.end()};
}

Json to_json(const Value& value) {
  return std::visit(
      []<class T>(const T& held) {
        if constexpr (std::is_same_v<T, std::monostate>) {
          return Json();
        } else {
          return Json(held);
        }
      },
      value);
}

}  // namespace gesso
