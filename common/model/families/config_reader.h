#pragma once

#include <map>
#include <memory>
#include <set>
#include <string>
#include <vector>

#include "common/base/json.h"
#include "proto/forward.h"

namespace tlcoord {

inline constexpr int kMaxLayers = 1024;
inline constexpr int kMaxWidth = 1 << 20;
inline constexpr int kMaxRows = 1 << 24;

// The values of a config.json. A missing or null value gives the fallback, and errors are JobErrors.
//
// It remembers what it is asked. That is how `model.config` knows a family's keys, and how a refusal to
// resume names the keys that differ. So a family reads each of its keys whatever the others say.
class ConfigReader {
 public:
  struct Record {
    std::set<std::string> keys;                   // of the top level
    std::map<std::string, std::string> settings;  // each value that was read, or its fallback, as JSON
    std::vector<std::string> notices;
  };

  explicit ConfigReader(const v1::ModelSource& model);

  const Json& json() const { return json_; }
  const Record& record() const { return *record_; }

  bool is_set(const std::string& key) const { return !ask(key).is_null(); }
  // Also false for an empty section, as in Transformers.
  bool has_section(const std::string& key) const { return !ask(key).empty(); }
  ConfigReader section(const std::string& key) const;
  // Takes `alias` as another name for `key`.
  void merge_alias(const std::string& key, const std::string& alias);
  // Replaces or adds this section's values with those of `other`. Messages then name that section.
  void update_from(const ConfigReader& other);
  // Takes the value `alias` of this key as `value`.
  void merge_value_alias(const std::string& key, const std::string& value, const std::string& alias);
  // Accepts keys that do not change the arithmetic.
  void ignore(std::initializer_list<const char*> keys) const;
  void notify(std::string_view notice) const { record_->notices.emplace_back(notice); }

  [[noreturn]] void refuse(const std::string& key, std::string_view problem) const;

  int count(const std::string& key, int fallback, int most, int least = 1) const;
  // For a key whose null means something else than its absence.
  int nullable_count(const std::string& key, int if_missing, int if_null, int most) const;
  double number(const std::string& key, double fallback, double least, double most) const;
  double fraction(const std::string& key, double fallback) const { return number(key, fallback, 0, 1); }
  bool flag(const std::string& key, bool fallback) const;
  // A missing value is the first.
  std::string one_of(const std::string& key, const std::vector<std::string>& supported) const;
  // Lists of exactly `length`. A missing list is empty.
  std::vector<double> numbers(const std::string& key, int length, double least, double most) const;

  std::vector<std::string> each_one_of(const std::string& key, int length,
                                       const std::vector<std::string>& supported) const;
  // A list of any length, of whole numbers from 0 to `most`.
  std::vector<int> whole_numbers(const std::string& key, int most) const;

 private:
  // Looks the key up, and records it as one that the family knows.
  const Json& ask(const std::string& key) const;
  template <typename Value>
  Value remember(const std::string& key, Value value) const;

  std::string file_;
  const char* file_key_;        // the job key that names that file
  std::string prefix_;          // of a section's keys in messages
  std::string setting_prefix_;  // the same in the record, where it leaves out which form the config has
  Json json_;
  std::shared_ptr<Record> record_ = std::make_shared<Record>();
};

}  // namespace tlcoord
