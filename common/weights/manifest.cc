#include "common/weights/manifest.h"

#include "common/base/hash.h"
#include "common/base/json.h"

namespace tlcoord {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(LossTrend, level_millionths, spike_step)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Mesh, dp, tp, pp)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Manifest::Entry, name, bytes, checksum)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Manifest, step, generation, identity, settings, loss_trend, mesh,
                                   micro_batch_size, precision, shards, model_files)

namespace {

constexpr int kVersion = 2;
constexpr int64_t kMaxManifestBytes = 64 << 20;

// Over the compact form with sorted keys. It holds no fractions, so any JSON library prints it alike.
std::string checksum_of(const Json& body) { return to_hex(checksum(body.dump())); }

}  // namespace

std::string to_text(const Manifest& manifest) {
  Json json = manifest;
  json["version"] = manifest.splits_boxes ? kVersion : 1;
  if (manifest.splits_boxes) json["residuals"] = manifest.residuals;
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
  if (member(json, "version") != 1 && member(json, "version") != kVersion) {
    throw InputError("{} has format version {}, and this release reads up to {}; upgrade tlcoord", path,
                     member(json, "version").dump(), kVersion);
  }
  Manifest manifest;
  json.emplace("precision", manifest.precision);
  json.emplace("settings", manifest.settings);
  json.emplace("loss_trend", manifest.loss_trend);
  try {
    manifest = json;
    manifest.splits_boxes = json["version"] == kVersion;
    if (manifest.splits_boxes) manifest.residuals = json.at("residuals");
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
