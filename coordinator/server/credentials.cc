#include "coordinator/server/credentials.h"

#include <openssl/crypto.h>
#include <sys/file.h>
#include <sys/stat.h>

#include "common/base/hash.h"
#include "common/base/json.h"
#include "common/base/plain_characters.h"
#include "common/base/text.h"
#include "common/base/units.h"

namespace tlcoord {
namespace {

constexpr int kVersion = 3;
constexpr int kTokenWords = 4;  // 256 bits
constexpr size_t kMaxTokens = 1000;
constexpr const char* kFileName = "credentials.json";
constexpr const char* kDashboardToken = "dashboard";

std::string make_secret(UserRole role) {
  return fmt::format("tl{}_{}", name_of(role)[0], random_hex(kTokenWords));
}

// Whether the coordinator writes an access file for the token.
bool is_published(const Token& token) { return token.name == "client" || token.name == "worker"; }

std::string text_in(const Json& object, const char* key, const std::string& path) {
  const Json& value = member(object, key);
  if (!value.is_string() || value == "")
    throw InputError("{}: {} is missing; restore the file, or remove it to make new credentials", path, key);
  return value;
}

Token token_in(const Json& entry, const std::string& path) {
  const std::optional<UserRole> role = role_named(text_in(entry, "role", path));
  if (!role) throw InputError("{}: a token's role must be {}", path, join(kTokenRoles, " or "));
  Token token{{text_in(entry, "name", path), *role}, text_in(entry, "secret", path)};
  if (entry.contains("user")) token.unix_user = text_in(entry, "user", path);
  for (const char* key : {"max_gpus", "max_priority"}) {
    if (entry.contains(key) && !entry[key].is_number_integer())
      throw InputError("{}: {} of '{}' must be a whole number", path, key, token.name);
  }
  if (entry.contains("max_gpus")) token.max_gpus = entry["max_gpus"].get<int>();
  if (entry.contains("max_priority")) token.max_priority = entry["max_priority"].get<int64_t>();
  return token;
}

OrderedJson json_of(const Token& token) {
  OrderedJson entry = {{"name", token.name}, {"role", name_of(token.role)}, {"secret", token.secret}};
  if (!token.unix_user.empty()) entry["user"] = token.unix_user;
  if (token.max_gpus) entry["max_gpus"] = *token.max_gpus;
  if (token.max_priority) entry["max_priority"] = *token.max_priority;
  return entry;
}

std::vector<Token> tokens_in(const Json& file, const std::string& path) {
  if (file["version"] == 1) {
    return {{{"client", UserRole::kAdmin}, text_in(file, "client_token", path)},
            {{"worker", UserRole::kWorker}, text_in(file, "worker_token", path)}};
  }
  std::vector<Token> tokens;
  for (const Json& entry : member(file, "tokens")) {
    Token& token = tokens.emplace_back(token_in(entry, path));
    if (file["version"] == 2 && token.name == "client" && token.role == UserRole::kClient)
      token.role = UserRole::kAdmin;
  }
  return tokens;
}

bool is_plain_name(const std::string& name) {
  return !name.empty() && name.size() <= 64 && is_alphanumeric_or(name, "-_.@");
}

void check_user(const User& user) {
  if (!is_plain_name(user.name))
    throw InputError("a token's name is 1 to 64 letters, digits and any of -_.@");
  const bool submits = user.role == UserRole::kClient || user.role == UserRole::kAdmin;
  if (!submits && (!user.unix_user.empty() || user.max_gpus || user.max_priority))
    throw InputError("a {} token submits no jobs, so it takes no --user, --max-gpus or --max-priority",
                     name_of(user.role));
  if (user.unix_user == "root") throw InputError("--user cannot be root; name an ordinary user");
  if (!user.unix_user.empty() && (!is_plain_name(user.unix_user) || parse_integer(user.unix_user)))
    throw InputError("--user is '{}'; give a Unix user's name, not a number", one_line(user.unix_user));
}

}  // namespace

std::optional<UserRole> role_named(const std::string& name) {
  const auto found = std::ranges::find(kTokenRoles, name);
  return found != kTokenRoles.end() ? std::optional(static_cast<UserRole>(found - kTokenRoles.begin()))
                                    : std::nullopt;
}

Credentials::Credentials(fs::path state_dir) : folder_(std::move(state_dir)) {
  if (exist_in(folder_)) {
    refresh();
    return;
  }
  change([&] {
    authority_ = make_authority();
    tokens_ = {{{"client", UserRole::kAdmin}, make_secret(UserRole::kAdmin)},
               {{"worker", UserRole::kWorker}, make_secret(UserRole::kWorker)}};
  });
}

bool Credentials::exist_in(const fs::path& state_dir) { return path_exists(state_dir / kFileName); }

void Credentials::refresh() {
  const std::string path = folder_ / kFileName;
  struct stat status {};
  if (stat(path.c_str(), &status) != 0) return;
  const std::string stamp = fmt::format("{} {} {} {}", status.st_ino, status.st_size, status.st_ctim.tv_sec,
                                        status.st_ctim.tv_nsec);
  if (stamp == stamp_) return;
  const Json json = parse_json_object(read_text_file(path, 1 << 20), path);
  if (member(json, "version") != 1 && member(json, "version") != 2 && member(json, "version") != kVersion) {
    throw InputError("{} has format version {}, and this release reads up to {}; upgrade tlcoord", path,
                     member(json, "version").dump(), kVersion);
  }
  authority_ = {text_in(json, "authority_certificate", path), text_in(json, "authority_key", path)};
  tokens_ = tokens_in(json, path);
  if (member(json, "published_address").is_string()) published_address_ = json["published_address"];
  is_pinned_ = member(json, "address_is_pinned") == true;
  stamp_ = stamp;
}

void Credentials::change(const std::function<void()>& edit) {
  const std::lock_guard lock(mutex_);
  const File against_other_processes(folder_, O_RDONLY);
  flock(against_other_processes.fd(), LOCK_EX);
  refresh();
  stamp_.clear();  // so that an edit that is not saved is not kept
  edit();
  OrderedJson json = {{"version", kVersion},
                      {"authority_certificate", authority_.certificate},
                      {"authority_key", authority_.private_key},
                      {"published_address", published_address_},
                      {"address_is_pinned", is_pinned_},
                      {"tokens", OrderedJson::array()}};
  for (const Token& token : tokens_) json["tokens"].push_back(json_of(token));
  write_file_atomically(folder_ / kFileName, json.dump(1) + "\n", 0600);
}

Certificate Credentials::authority() {
  const std::lock_guard lock(mutex_);
  return authority_;
}

std::vector<Token> Credentials::tokens() {
  const std::lock_guard lock(mutex_);
  refresh();
  return tokens_;
}

std::optional<Token> Credentials::identify(std::string_view secret) {
  const std::lock_guard lock(mutex_);
  refresh();
  for (const Token& token : tokens_) {
    if (token.secret.size() == secret.size() &&
        CRYPTO_memcmp(token.secret.data(), secret.data(), secret.size()) == 0)
      return token;
  }
  return std::nullopt;
}

Quotas Credentials::quotas() {
  Quotas quotas;
  for (const Token& token : tokens()) {
    if (token.max_gpus) quotas[token.name] = *token.max_gpus;
  }
  return quotas;
}

std::vector<Token>::iterator Credentials::find(const std::string& name) {
  const auto found =
      std::find_if(tokens_.begin(), tokens_.end(), [&](const Token& token) { return token.name == name; });
  if (found == tokens_.end())
    throw InputError("there is no token '{}'; 'tlcoord token list' shows them", name);
  return found;
}

Access Credentials::access_with(const Token& token) const {
  return {HostPort::parse(published_address_, (folder_ / kFileName).string()), authority_.certificate,
          token.secret};
}

Access Credentials::create(const User& user) {
  check_user(user);
  const std::string& name = user.name;
  Access access;
  change([&] {
    if (std::any_of(tokens_.begin(), tokens_.end(), [&](const Token& token) { return token.name == name; }))
      throw InputError("there is a token '{}' already; 'tlcoord token rotate' replaces it", name);
    if (tokens_.size() >= kMaxTokens)
      throw InputError("there are {} tokens, which is the limit; revoke some", kMaxTokens);
    access = access_with(tokens_.emplace_back(Token{user, make_secret(user.role)}));
  });
  return access;
}

Access Credentials::rotate(const std::string& name) {
  Access access;
  change([&] {
    Token& token = *find(name);
    token.secret = make_secret(token.role);
    access = access_with(token);
    if (is_published(token)) write_access_file(folder_ / (name + ".yaml"), access);
  });
  return access;
}

void Credentials::update(const std::string& name, const std::function<void(User&)>& edit) {
  change([&] {
    Token& token = *find(name);
    const UserRole before = token.role;
    edit(token);
    check_user(token);
    if (token.role != before && (name == kDashboardToken || is_published(token)))
      throw InputError("the token '{}' keeps its role; create another", name);
  });
}

void Credentials::revoke(const std::string& name) {
  change([&] { tokens_.erase(find(name)); });
}

void Credentials::write_access_files(const std::string& address) {
  const bool has_moved = published_address_ != address;
  published_address_ = address;
  for (const Token& token : tokens_) {
    const fs::path path = folder_ / (token.name + ".yaml");
    if (is_published(token) && (has_moved || !path_exists(path))) write_access_file(path, access_with(token));
  }
  write_file_atomically(folder_ / "ca.pem", authority_.certificate);
}

void Credentials::publish(const HostPort& address) {
  change([&] { write_access_files(is_pinned_ ? published_address_ : address.to_string()); });
}

void Credentials::pin(const HostPort& address) {
  change([&] {
    is_pinned_ = true;
    write_access_files(address.to_string());
  });
}

std::string Credentials::dashboard_secret() {
  std::string secret;
  change([&] {
    const auto is_it = [](const Token& token) { return token.name == kDashboardToken; };
    if (std::none_of(tokens_.begin(), tokens_.end(), is_it))
      tokens_.push_back({{kDashboardToken, UserRole::kReadOnly}, make_secret(UserRole::kReadOnly)});
    const Token& token = *find(kDashboardToken);
    // The dashboard's link is logged, so its token must be read-only.
    if (token.role != UserRole::kReadOnly) {
      throw InputError("--http needs the name '{0}' for a read-only token; run 'tlcoord token revoke {0}'",
                       kDashboardToken);
    }
    secret = token.secret;
  });
  return secret;
}

}  // namespace tlcoord
