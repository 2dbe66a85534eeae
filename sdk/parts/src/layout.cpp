#include <gesso/parts/layout.h>

namespace gesso::parts {

Original Layout::operator()(const std::string& name) const {
  for (const Rule& rule : rules_) {
    std::string declared = rule.declared;
    std::string original = rule.original;
    if (const size_t mark = declared.find('#'); mark != std::string::npos) {
      if (mark >= name.size()) continue;
      const std::string number = name.substr(mark, name.find('.', mark) - mark);
      declared.replace(mark, 1, number);
      original.replace(original.find('#'), 1, number);
    }
    if (name == declared || name.starts_with(declared + ".")) {
      return {.name = original + name.substr(declared.size()), .form = rule.form};
    }
  }
  return {.name = name};
}

}  // namespace gesso::parts
