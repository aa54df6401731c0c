#include "common/spec/data_keys.h"

#include <algorithm>
#include <chrono>

#include "common/base/text.h"
#include "proto/job/data.proto.h"

namespace tlcoord {
namespace {

bool is_map(const Field& field) { return field && field.node()->kind == YamlNode::Kind::kMap; }

void read_training_entry(const Field& entry, const fs::path& folder, v1::Data& data) {
  if (!is_map(entry)) return data.add_train(entry.path(folder));
  const Section section(entry, {"path", "weight"});
  data.add_train(section["path"].required("a file or a glob").path(folder));
  if (section["weight"]) data.add_train_weights(section["weight"].number(0));
}

}  // namespace

void read_data_options(const Section& section, const fs::path& folder, v1::Data& data) {
  data.set_format(section["format"].choice<v1::DataFormat>());
  const std::string tokenizer = section["tokenizer"].text("auto");
  const bool is_path = tokenizer != "auto" && tokenizer != "bytes";
  data.set_tokenizer(is_path ? section["tokenizer"].path(folder) : tokenizer);
  data.set_sequence_length(section["sequence_length"].positive_or_zero_if_missing());
  data.set_shuffle(section["shuffle"].boolean(true));
  data.set_loss_on(section["loss_on"].choice<v1::LossOn>());
  data.set_document_mask(section["document_mask"].boolean(false));
  if (section["chat_template"]) data.set_chat_template(section["chat_template"].path(folder));
  data.set_chat_date(section["chat_date"].text());
}

void read_training_data(const Section& section, const fs::path& folder, v1::Data& data) {
  for (const Field& entry : section["train"].required(kDataFiles).one_or_many())
    read_training_entry(entry, folder, data);
  read_validation_data(section["validation"], folder, data);
  data.set_validation_split(section["validation_split"].number(0));
}

void read_validation_data(const Field& field, const fs::path& folder, v1::Data& data) {
  if (!is_map(field)) {
    for (const Field& item : field.one_or_many()) data.add_validation(item.path(folder));
    return;
  }
  for (const YamlNode& set : field.node()->children) {
    const Field files(&set, field.key() + "." + set.key);
    if (set.key == "path")
      throw JobError(files.key(),
                     "a map under data.validation names its sets; write 'validation: FILE', or give the set "
                     "a name other than path");
    if (files.required(kDataFiles).one_or_many().empty()) files.expected(kDataFiles);
    for (const Field& item : files.one_or_many()) {
      data.add_validation(item.path(folder));
      data.add_validation_names(set.key);
    }
  }
}

void check_chat_date(const char* key, const std::string& date) {
  if (date.empty()) return;
  const bool has_form = date.size() == 10 && date[4] == '-' && date[7] == '-' &&
                        std::ranges::count_if(date, [](char c) { return c >= '0' && c <= '9'; }) == 8;
  const auto number = [&](size_t at, size_t digits) { return std::stoi(date.substr(at, digits)); };
  if (has_form && number(0, 4) > 0 && (std::chrono::year(number(0, 4)) / number(5, 2) / number(8, 2)).ok())
    return;
  throw JobError(key, "{} is '{}'; give a day as YYYY-MM-DD, such as 2025-07-26", key,
                 one_line(date.substr(0, 40)));
}

}  // namespace tlcoord
