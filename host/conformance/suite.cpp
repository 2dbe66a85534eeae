#include "conformance/suite.h"

#include <cstring>
#include <iostream>

#include "util/errors.h"
#include "util/text.h"

namespace gesso::conformance {

Suite::Suite(Catalog& catalog, std::string device_name)
    : catalog_(catalog), device_name_(std::move(device_name)), device_(device_name_) {
  device_.activate();
  std::string name = fs::temp_directory_path() / "gesso-check-XXXXXX";
  if (mkdtemp(name.data()) == nullptr) fail("Cannot make ", name, ": ", std::strerror(errno), ". Set TMPDIR.");
  folder_ = name;
}

Suite::~Suite() {
  std::error_code left;
  if (failures_ == 0) fs::remove_all(folder_, left);
}

bool Suite::check(const std::string& claim, const std::function<void()>& test) {
  ++checks_;
  std::cout << "  " << claim << ": " << std::flush;  // the test may crash
  try {
    test();
  } catch (const std::exception& error) {
    ++failures_;
    std::cout << "FAILED\n    " << join(split(message_of(error), "\n"), "\n    ") << '\n';
    return false;
  }
  std::cout << "ok\n";
  return true;
}

void Suite::skip(const std::string& claim, const std::string& reason) {
  std::cout << "  " << claim << ": skipped, as " << reason << '\n';
}

void require_close(const std::string& what, const Tensor& actual, const Tensor& expected, double limit) {
  if (actual.sizes() != expected.sizes())
    fail(what, ": the shape is ", actual.sizes(), ", not ", expected.sizes(), ".");
  if (actual.equal(expected)) return;
  const Tensor wanted = expected.detach().to(at::kDouble);
  const auto error = ((actual.detach().to(at::kDouble) - wanted).norm() / wanted.norm()).item<double>();
  if (!(error <= limit)) fail(what, ": the relative error is ", with_digits(error, 3), ", and may be ", limit, ".");
}

Tensor joined(const TensorMap& tensors) {
  Tensors rows;
  for (const auto& [name, tensor] : tensors) rows.push_back(tensor.detach().flatten().to(at::kFloat));
  return at::cat(rows);
}

}  // namespace gesso::conformance
