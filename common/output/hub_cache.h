#pragma once

// Models on the Hugging Face Hub, and this node's cache of them. Python starts only for what the cache lacks.

#include <string>
#include <vector>

#include "common/base/notify.h"
#include "common/base/process.h"
#include "proto/forward.h"

namespace tlcoord {

class HubCache {
 public:
  enum class Files { kWithoutWeights, kAll };

  // The job's `env` may choose the cache, the token and offline mode.
  HubCache(const v1::Job& job, Notify on_progress);

  // Where the files of model.commit are, or would be.
  fs::path folder_of(const v1::ModelSource& model) const;

  // Sets the model's commit, unless it has one, and its files. Downloads config.json.
  void resolve(v1::ModelSource& model, const Notify& notify) const;

  // Those of model.files that the cache lacks.
  std::vector<std::string> missing(const v1::ModelSource& model, Files files) const;
  void download(const v1::ModelSource& model, Files files) const;

 private:
  std::string ask(const v1::ModelSource& model, const std::vector<std::string>& files) const;

  Environment environment_;
  Notify on_progress_;
};

}  // namespace tlcoord
