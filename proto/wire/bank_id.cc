#include "narrowcast/wire/bank_id.h"

#include <openssl/evp.h>
#include <openssl/sha.h>

#include <bit>
#include <memory>
#include <string_view>

#include "absl/log/absl_check.h"
#include "absl/strings/escaping.h"

namespace narrowcast::wire {

namespace {

static_assert(std::endian::native == std::endian::little);

class ContentHash {
 public:
  ContentHash() {
    ABSL_CHECK(context_ && EVP_DigestInit_ex(context_.get(), EVP_sha256(), nullptr));
  }

  void AddBytes(const void* data, size_t size) {
    ABSL_CHECK(EVP_DigestUpdate(context_.get(), data, size));
  }
  void AddInteger(int64_t value) { AddBytes(&value, sizeof(value)); }
  void AddBankHeader(std::string_view format, const Shape& shape, Block block) {
    AddInteger(std::ssize(format));
    AddBytes(format.data(), format.size());
    AddInteger(std::ssize(shape));
    for (const int64_t dimension : shape) AddInteger(dimension);
    AddInteger(block.rows);
    AddInteger(block.cols);
  }

  std::string FinishAsHex() {
    std::string digest(SHA256_DIGEST_LENGTH, '\0');
    ABSL_CHECK(
        EVP_DigestFinal_ex(context_.get(), reinterpret_cast<uint8_t*>(digest.data()), nullptr));
    return absl::BytesToHexString(digest);
  }

 private:
  const std::unique_ptr<EVP_MD_CTX, decltype(&EVP_MD_CTX_free)> context_{EVP_MD_CTX_new(),
                                                                         EVP_MD_CTX_free};
};

}  // namespace

std::string ComputeBankId(const Layout& layout, const Planes& planes) {
  ContentHash hash;
  hash.AddBankHeader(layout.format().name, layout.shape(), layout.grid().block);
  hash.AddBytes(planes.global_scales, layout.global_scale_bytes());
  hash.AddBytes(planes.scales, layout.scale_bytes());
  hash.AddBytes(planes.codes, layout.code_bytes());
  return hash.FinishAsHex();
}

std::string ComputeBankId(const TensorSpec& bias, const uint8_t* data) {
  ContentHash hash;
  hash.AddBankHeader(GetDtypeInfo(bias.dtype()).name, bias.shape(), {0, 0});
  hash.AddBytes(data, bias.bytes());
  return hash.FinishAsHex();
}

std::string ComputeHessianId(const HessianPlan& plan, const uint8_t* data) {
  constexpr std::string_view kTag = "hessian";
  ContentHash hash;
  hash.AddBytes(kTag.data(), kTag.size());
  hash.AddInteger(plan.cols);
  hash.AddInteger(plan.group_cols);
  hash.AddBytes(&plan.damping, sizeof(plan.damping));
  hash.AddBytes(data, plan.bytes());
  return hash.FinishAsHex();
}

}  // namespace narrowcast::wire
