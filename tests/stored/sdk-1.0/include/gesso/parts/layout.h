#pragma once

#include <gesso/scope.h>

namespace gesso::parts {

/// A table for `NetworkSpec::original`. The first rule that matches the start of a name replaces that start, and a name
/// that none matches stays. A rule matches whole words between dots, and # stands for one number.
class Layout {
 public:
  struct Rule {
    std::string declared, original;
    Original::Form form = Original::Form::same;
  };

  explicit Layout(std::vector<Rule> rules) : rules_(std::move(rules)) {}

  Original operator()(const std::string& name) const;

 private:
  std::vector<Rule> rules_;
};

}  // namespace gesso::parts
