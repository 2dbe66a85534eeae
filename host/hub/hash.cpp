#include "hub/hash.h"

#include <boost/algorithm/hex.hpp>
#include <gesso/error.h>
#include <openssl/evp.h>

#include <vector>

namespace gesso {

HubHash::HubHash(bool by_git, int64_t size) : state_(EVP_MD_CTX_new(), &EVP_MD_CTX_free) {
  EVP_DigestInit(state_.get(), by_git ? EVP_sha1() : EVP_sha256());
  if (by_git) add(concat("blob ", size, '\0'));
}

void HubHash::add(std::string_view bytes) { EVP_DigestUpdate(state_.get(), bytes.data(), bytes.size()); }

std::string HubHash::hex() {
  std::vector<unsigned char> sum(EVP_MD_CTX_get_size(state_.get()));
  EVP_DigestFinal(state_.get(), sum.data(), nullptr);
  std::string digits;
  boost::algorithm::hex_lower(sum, std::back_inserter(digits));
  return digits;
}

}  // namespace gesso
