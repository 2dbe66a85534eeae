#pragma once

#include <openssl/evp.h>

#include <algorithm>
#include <stdexcept>
#include <string>

namespace gesso {

/// Throws `std::invalid_argument` if `text` is not base64.
inline std::string from_base64(const std::string& text) {
  std::string bytes(text.size(), '\0');
  const int size = EVP_DecodeBlock(reinterpret_cast<unsigned char*>(bytes.data()),
                                   reinterpret_cast<const unsigned char*>(text.data()), static_cast<int>(text.size()));
  const auto padding = std::ranges::count(text, '=');  // OpenSSL decodes it as zeros
  if (size < padding) throw std::invalid_argument("a value is not base64");
  bytes.resize(size - padding);
  return bytes;
}

}  // namespace gesso
