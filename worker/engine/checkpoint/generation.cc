#include "worker/engine/checkpoint/generation.h"

#include <array>
#include <cerrno>
#include <set>

#include "common/base/hash.h"
#include "common/base/text.h"
#include "common/base/units.h"
#include "common/weights/checkpoint_folder.h"

namespace tlcoord {
namespace {

constexpr int64_t kMaxClaimBytes = 1024;

// A claim is three lines: its owner, the attempt's number, and a nonce.
std::vector<std::string> read_claim(const File& file) {
  std::vector<std::string> lines = split(file.read_at(0, kMaxClaimBytes), '\n');
  lines.resize(3);
  return lines;
}

bool try_lock(File& claim) {
  try {
    return claim.try_lock();
  } catch (const FileError&) {
    return true;  // a file system without locks; a later claim still stops the earlier job
  }
}

}  // namespace

Generation::Generation(const fs::path& output, const v1::AttemptId& attempt, const std::string& node,
                       Groups& groups)
    : folder_(output / ".generations"),
      owner_(fmt::format("{} of cluster {}", attempt.job(), attempt.cluster())) {
  const uint64_t own_nonce = checksum(random_hex(1));
  if (groups.world->rank() == 0) claim(attempt, own_nonce);
  const auto [number, nonce] =
      groups.gather(std::array<uint64_t, 2>{static_cast<uint64_t>(number_), own_nonce})[0];
  number_ = static_cast<int64_t>(number);
  require_shared(nonce, node, groups);
}

void Generation::claim(const v1::AttemptId& attempt, uint64_t nonce) {
  make_folders(folder_);
  // Checkpoints count too: they may have been copied here without the claims.
  const std::vector<CheckpointName> checkpoints = list_checkpoints(folder_.parent_path() / "checkpoints");
  if (!checkpoints.empty()) number_ = checkpoints.front().generation;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder_)) {
    number_ = std::max(number_, parse_integer(entry.path().filename().string()).value_or(0));
  }

  if (path_exists(claim_path(number_))) {
    File latest(claim_path(number_), O_RDWR);
    const std::vector<std::string> lines = read_claim(latest);
    if (lines[0] != owner_ && !try_lock(latest)) {
      throw InputError("{} is in use by {}, which is still running; stop it or choose another output",
                       folder_.parent_path().string(), lines[0]);
    }
    if (lines[0] == owner_ && parse_integer(lines[1]).value_or(0) > attempt.number()) throw_superseded();
  }
  ++number_;
  try {
    lock_.emplace(claim_path(number_), O_RDWR | O_CREAT | O_EXCL);
  } catch (const FileError& error) {
    if (error.code() != EEXIST) throw;
    throw Error("another attempt claimed {} at the same moment", folder_.parent_path().string());
  }
  try_lock(*lock_);
  lock_->write(fmt::format("{}\n{}\n{}\n", owner_, attempt.number(), to_hex(nonce)));
  lock_->sync();
  sync_folder(folder_);
}

void Generation::require_shared(uint64_t nonce, const std::string& node, Groups& groups) const {
  struct Sighting {
    bool sees_claim;
    std::array<char, 255> node;
  };
  Sighting mine{};
  mine.sees_claim = path_exists(claim_path(number_)) &&
                    read_claim(File::open_to_read(claim_path(number_)))[2] == to_hex(nonce);
  node.copy(mine.node.data(), mine.node.size() - 1);

  const std::vector<Sighting> all = groups.gather(mine);
  std::set<std::string> apart;
  for (const Sighting& sighting : all) {
    if (!sighting.sees_claim) apart.insert(sighting.node.data());
  }
  if (apart.empty()) return;
  throw InputError(
      "{} on {} is not the same folder as on {}; put output on a file system that all nodes share",
      folder_.parent_path().string(), join({apart.begin(), apart.end()}, ", "), all[0].node.data());
}

void Generation::require_current() const {
  if (!path_exists(claim_path(number_ + 1))) return;
  // A stale attempt can slip in while a claim is being written, which must not end the job.
  if (const std::string owner = read_claim(File::open_to_read(claim_path(number_ + 1)))[0];
      owner == owner_ || owner.empty())
    throw Error("another attempt has taken over {}", folder_.parent_path().string());
  throw_superseded();
}

void Generation::throw_superseded() const {
  throw InputError("a later attempt or another job has taken over {}", folder_.parent_path().string());
}

}  // namespace tlcoord
