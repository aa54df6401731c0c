#include "common/data/datasets.h"

#include <algorithm>
#include <cmath>

#include "common/base/text.h"
#include "proto/job.proto.h"
#include "proto/job/data.proto.h"
#include "proto/job/train.proto.h"

namespace tlcoord {
namespace {

std::vector<std::string> set_names(const v1::Data& data) {
  std::vector<std::string> names(data.validation_names().begin(), data.validation_names().end());
  names.erase(std::unique(names.begin(), names.end()), names.end());
  return names;
}

// The nearest count that leaves a sample on either side.
int64_t held_out_count(const v1::Data& data, const std::string& key, int64_t samples) {
  if (samples < 2) {
    throw InputError(
        "{} has only {}, so data.validation_split cannot hold any out; add data, or remove that key", key,
        count_of(samples, "sample"));
  }
  return std::clamp<int64_t>(std::llround(data.validation_split() * static_cast<double>(samples)), 1,
                             samples - 1);
}

}  // namespace

std::vector<Corpus::Files> training_groups(const v1::Data& data, const Corpus::Files& files) {
  if (files.empty()) return {};
  if (data.train_weights().empty()) return {files};
  std::vector<Corpus::Files> groups(data.train_weights_size());
  for (const v1::InputFile& file : files) *groups.at(file.entry()).Add() = file;
  return groups;
}

std::vector<Corpus::Files> validation_groups(const v1::Data& data, const Corpus::Files& files) {
  if (files.empty()) return {};
  if (data.validation_names().empty()) return {files};
  const std::vector<std::string> names = set_names(data);
  std::vector<Corpus::Files> groups(names.size());
  for (const v1::InputFile& file : files)
    *groups[std::ranges::find(names, data.validation_names(file.entry())) - names.begin()].Add() = file;
  return groups;
}

Datasets open_datasets(const v1::Job& job, const v1::Inputs& inputs, const TokenCache& cache,
                       int sequence_length, const Notify& notify) {
  const v1::Data& data = job.data();
  const auto document_end = inputs.has_document_end() ? std::optional(inputs.document_end()) : std::nullopt;
  const auto open = [&](const std::string& key, const Corpus::Files& files) -> SharedSamples {
    return Corpus(key.c_str(), files, cache).open(sequence_length, document_end, notify);
  };

  Datasets datasets;
  const std::vector<std::string> names = set_names(data);
  for (const Corpus::Files& files : validation_groups(data, inputs.validation())) {
    const std::string name = names.empty() ? "" : names[datasets.validation.size()];
    datasets.validation.push_back(
        {name, open(name.empty() ? "data.validation" : "data.validation." + name, files)});
  }

  std::vector<SharedSamples> parts;
  std::vector<SharedSamples> held_out;
  for (const Corpus::Files& files : training_groups(data, inputs.training())) {
    const std::string key =
        data.train_weights().empty() ? "data.train" : fmt::format("entry {} of data.train", parts.size() + 1);
    SharedSamples samples = open(key, files);
    if (data.validation_split() > 0) {
      const SplitSamples split =
          split_samples(samples, held_out_count(data, key, samples->count()), job.train().seed());
      samples = split.kept;
      held_out.push_back(split.held_out);
    }
    // Each part has its own order, so that parts of one size are not shuffled alike.
    const auto seed = static_cast<int64_t>(static_cast<uint64_t>(job.train().seed()) ^ (parts.size() << 40U));
    parts.push_back(in_epochs(samples, data.shuffle() ? std::optional(seed) : std::nullopt));
  }
  if (!held_out.empty()) datasets.validation.push_back({"", joined(held_out)});
  if (parts.size() == 1) datasets.training = parts.front();
  if (parts.size() > 1)
    datasets.training = mixture_of(parts, {data.train_weights().begin(), data.train_weights().end()});
  return datasets;
}

}  // namespace tlcoord
