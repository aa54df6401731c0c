#include "coordinator/server/certificates.h"

#include <openssl/err.h>
#include <openssl/pem.h>
#include <openssl/x509v3.h>

#include <memory>

#include "common/base/address.h"
#include "common/base/hash.h"
#include "common/rpc/access_file.h"

namespace tlcoord {
namespace {

using Key = std::unique_ptr<EVP_PKEY, decltype(&EVP_PKEY_free)>;
using Cert = std::unique_ptr<X509, decltype(&X509_free)>;
using Text = std::unique_ptr<BIO, decltype(&BIO_free)>;
using Extensions = std::initializer_list<std::pair<int, std::string>>;

void check(bool ok) {
  if (ok) return;
  const char* reason = ERR_reason_error_string(ERR_get_error());
  throw Error("cannot make a TLS certificate: {}", reason != nullptr ? reason : "OpenSSL gave no reason");
}

Text text_of(const std::string& pem) {
  return {BIO_new_mem_buf(pem.data(), static_cast<int>(pem.size())), BIO_free};
}

template <typename Write>
std::string to_pem(Write write) {
  const Text text(BIO_new(BIO_s_mem()), BIO_free);
  check(write(text.get()) == 1);
  char* data = nullptr;
  const size_t size = BIO_get_mem_data(text.get(), &data);
  return {data, size};
}

// Self-signed if there is no issuer.
Certificate issue(const std::string& name, Extensions extensions, X509* issuer, EVP_PKEY* issuer_key) {
  const Key key(EVP_PKEY_Q_keygen(nullptr, nullptr, "EC", "P-256"), EVP_PKEY_free);
  const Cert owned(X509_new(), X509_free);
  check(key && owned);
  X509* certificate = owned.get();
  X509* signer = issuer != nullptr ? issuer : certificate;
  check(X509_set_version(certificate, X509_VERSION_3) == 1);
  check(ASN1_INTEGER_set_uint64(X509_get_serialNumber(certificate), checksum(random_hex(2)) >> 1) == 1);
  // Valid at any date: a node's wrong clock, or an expiry that nobody planned for, must not stop a cluster.
  check(ASN1_TIME_set_string_X509(X509_getm_notBefore(certificate), "19700101000000Z") == 1);
  check(ASN1_TIME_set_string_X509(X509_getm_notAfter(certificate), "99991231235959Z") == 1);
  check(X509_NAME_add_entry_by_txt(X509_get_subject_name(certificate), "CN", MBSTRING_ASC,
                                   reinterpret_cast<const unsigned char*>(name.c_str()), -1, -1, 0) == 1);
  check(X509_set_issuer_name(certificate, X509_get_subject_name(signer)) == 1);
  check(X509_set_pubkey(certificate, key.get()) == 1);

  X509V3_CTX context;
  X509V3_set_ctx(&context, signer, certificate, nullptr, nullptr, 0);
  for (const auto& [id, value] : extensions) {
    const std::unique_ptr<X509_EXTENSION, decltype(&X509_EXTENSION_free)> extension(
        X509V3_EXT_conf_nid(nullptr, &context, id, value.c_str()), X509_EXTENSION_free);
    check(extension && X509_add_ext(certificate, extension.get(), -1) == 1);
  }
  check(X509_sign(certificate, issuer_key != nullptr ? issuer_key : key.get(), EVP_sha256()) > 0);
  return {to_pem([&](BIO* out) { return PEM_write_bio_X509(out, certificate); }), to_pem([&](BIO* out) {
            return PEM_write_bio_PrivateKey(out, key.get(), nullptr, nullptr, 0, nullptr, nullptr);
          })};
}

}  // namespace

Certificate make_authority() {
  return issue("tlcoord authority " + random_hex(1),
               {{NID_basic_constraints, "critical,CA:TRUE,pathlen:0"},
                {NID_key_usage, "critical,keyCertSign"},
                {NID_subject_key_identifier, "hash"}},
               nullptr, nullptr);
}

Certificate make_server_certificate(const Certificate& authority, const std::string& host) {
  const Cert issuer(PEM_read_bio_X509(text_of(authority.certificate).get(), nullptr, nullptr, nullptr),
                    X509_free);
  const Key issuer_key(
      PEM_read_bio_PrivateKey(text_of(authority.private_key).get(), nullptr, nullptr, nullptr),
      EVP_PKEY_free);
  check(issuer && issuer_key);
  const std::string names = fmt::format("DNS:{},DNS:localhost,IP:127.0.0.1,IP:::1,{}:{}", kServerName,
                                        is_ip_address(host) ? "IP" : "DNS", host);
  return issue(kServerName,
               {{NID_basic_constraints, "critical,CA:FALSE"},
                {NID_key_usage, "critical,digitalSignature"},
                {NID_ext_key_usage, "serverAuth"},
                {NID_authority_key_identifier, "keyid"},
                {NID_subject_alt_name, names}},
               issuer.get(), issuer_key.get());
}

}  // namespace tlcoord
