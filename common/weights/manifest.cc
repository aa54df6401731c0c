#include "common/weights/manifest.h"

#include "common/base/hash.h"
#include "common/base/json.h"
#include "common/base/json_integers.h"

namespace tlcoord {

void to_json(Json& json, const ByAxis<int>& sizes) {
  for (const Axis axis : kAxes) json[name_of(axis)] = sizes[axis];
}

void from_json(const Json& json, ByAxis<int>& sizes) {
  for (const Axis axis : kAxes) sizes[axis] = json.value(name_of(axis), 1);
}

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(LossTrend, level_millionths, spike_step)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Milestone, tokens, validation_loss_billionths)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Manifest::Entry, name, bytes, checksum)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Manifest, step, generation, identity, settings, loss_trend, milestone,
                                   mesh, micro_batch_size, precision, residuals, shards, model_files)

namespace {

constexpr int kVersion = 3;
constexpr int64_t kMaxManifestBytes = 64 << 20;

// Over the compact form with sorted keys. It holds no fractions, so any JSON library prints it alike.
std::string checksum_of(const Json& body) { return to_hex(checksum(body.dump())); }

// The one migration of manifests: earlier releases wrote fewer fields.
void add_missing_fields(Json& json) {
  const Json defaults = Manifest();
  for (const char* key : {"precision", "settings", "loss_trend", "milestone", "residuals"})
    json.emplace(key, defaults[key]);
}

}  // namespace

std::string to_text(const Manifest& manifest) {
  Json json = manifest;
  json["version"] = kVersion;
  json["checksum"] = checksum_of(json);
  return json.dump(1) + "\n";
}

void write_manifest(const fs::path& checkpoint, const Manifest& manifest) {
  write_file(checkpoint / "manifest.json", to_text(manifest));
}

Manifest read_manifest(const fs::path& checkpoint) {
  const fs::path path = checkpoint / "manifest.json";
  return parse_manifest(parse_checkpoint_part([&] { return read_file(path, kMaxManifestBytes); }), path);
}

Manifest parse_manifest(std::string_view text, const std::string& path) {
  Json json = parse_checkpoint_part([&] { return parse_json_object(text, path); });
  const Json stated = member(json, "checksum");
  json.erase("checksum");
  if (stated != checksum_of(json)) throw DamagedCheckpoint("{}: its checksum does not match", path);
  if (const Json& version = member(json, "version");
      !version.is_number_integer() || version < 1 || version > kVersion) {
    throw InputError("{} has format version {}, and this release reads up to {}; upgrade tlcoord", path,
                     member(json, "version").dump(), kVersion);
  }
  if (!has_only_integers(json)) throw DamagedCheckpoint("{}: it has a number that is not an integer", path);
  Manifest manifest;
  add_missing_fields(json);
  try {
    manifest = json;
  } catch (const Json::exception& error) {
    throw DamagedCheckpoint("{}: {}", path, error.what());
  }
  for (const auto* entries : {&manifest.shards, &manifest.model_files}) {
    for (const Manifest::Entry& entry : *entries) {
      if (entry.name.find('/') != std::string::npos)
        throw DamagedCheckpoint("{}: it names a file outside its folder", path);
    }
  }
  return manifest;
}

}  // namespace tlcoord
