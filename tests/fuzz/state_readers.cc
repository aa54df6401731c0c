#include "common/base/hash.h"
#include "common/base/json.h"
#include "common/output/output_folder.h"
#include "common/output/run_record.h"
#include "common/rpc/access_file.h"
#include "common/weights/manifest.h"
#include "coordinator/server/credentials.h"
#include "coordinator/web/history.h"
#include "tests/fuzz/readers.h"
#include "worker/engine/train/metrics_file.h"

namespace tlcoord::test {
namespace {

// The input is given its right checksum, which a fuzzer could not find.
void read_checkpoint_manifest(std::string_view bytes) {
  Json json = parse_json_object(bytes, "manifest.json");
  json.erase("checksum");
  json["checksum"] = to_hex(checksum(json.dump()));
  const std::string text = to_text(parse_manifest(json.dump(), "manifest.json"));
  TL_ASSERT(to_text(parse_manifest(text, "manifest.json")) == text);
}

void read_run_json(std::string_view bytes) {
  const std::string text = to_text(parse_run_record(bytes, kRunRecordName));
  TL_ASSERT(to_text(parse_run_record(text, kRunRecordName)) == text);
}

void read_metrics(std::string_view bytes) {
  const MetricsFile file(write_input(kMetricsName, bytes).parent_path());
  if (!file.last_found()) throw InputError("no line of a step");
}

// The coordinator goes on adding to the curves that it has read.
void read_history(std::string_view bytes) {
  History history(bytes, "history.json");
  history.add({.step = 1 << 30, .loss = 1});
  history.add_restarts(3, 1 << 30);
  History(history.to_json().dump(), "history.json").to_json();
}

void read_credentials(std::string_view bytes) {
  Credentials(write_input("credentials.json", bytes).parent_path()).quotas();
}

void read_client_config(std::string_view bytes) {
  const Access access = read_access_file(write_input("client.yaml", bytes));
  const Access again = read_access_file(write_input("client.yaml", to_yaml(access)));
  TL_ASSERT(again.token == access.token && again.address.to_string() == access.address.to_string());
}

}  // namespace

Readers readers_of_stored_state() {
  return {{"client-config", read_client_config},
          {"credentials", read_credentials},
          {"history", read_history},
          {"manifest", read_checkpoint_manifest},
          {"metrics", read_metrics},
          {"run-record", read_run_json}};
}

}  // namespace tlcoord::test
