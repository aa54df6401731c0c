#pragma once

#include <fcntl.h>

#include <cstdint>
#include <filesystem>
#include <functional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "common/base/error.h"

namespace tlcoord {

namespace fs = std::filesystem;

// Owns a file descriptor.
class Descriptor {
 public:
  explicit Descriptor(int fd = -1) : fd_(fd) {}
  Descriptor(Descriptor&& other) noexcept : fd_(std::exchange(other.fd_, -1)) {}
  Descriptor& operator=(Descriptor other) noexcept {
    std::swap(fd_, other.fd_);
    return *this;
  }
  ~Descriptor();

  int get() const { return fd_; }
  bool is_open() const { return fd_ >= 0; }

 private:
  int fd_;
};

// A failed operation on a file. The message names the file.
class FileError : public InputError {
 public:
  FileError(std::string_view action, const fs::path& path, int code);

  int code() const { return code_; }
  const fs::path& path() const { return path_; }
  bool is_read() const { return is_read_; }
  // A fault of the storage, not of what the user asked for.
  bool may_pass() const;

 private:
  int code_;
  fs::path path_;
  bool is_read_;
};

// An open file whose errors name it.
class File {
 public:
  File(fs::path path, int flags, mode_t mode = 0666);

  // Opens a regular file; a folder, pipe or device is refused without blocking.
  static File open_to_read(const fs::path& path);
  static File create(const fs::path& path, mode_t mode = 0666) {
    return {path, O_WRONLY | O_CREAT | O_TRUNC, mode};
  }

  // A file in memory, which lives for as long as any process has it open.
  static File in_memory(const std::string& name);
  static File adopt(Descriptor descriptor, fs::path name) { return {std::move(name), std::move(descriptor)}; }

  void write(std::string_view bytes);
  void write_at(int64_t offset, std::string_view bytes);
  std::string read_at(int64_t offset, int64_t max_bytes) const;
  void truncate(int64_t size);
  void sync();
  // Takes an exclusive lock until the file is closed; false if another holder has it.
  bool try_lock();

  int64_t size() const;
  int fd() const { return descriptor_.get(); }
  const fs::path& path() const { return path_; }

 private:
  File(fs::path path, Descriptor descriptor) : path_(std::move(path)), descriptor_(std::move(descriptor)) {}

  fs::path path_;
  Descriptor descriptor_;
};

// A whole file, mapped read-only.
class MappedFile {
 public:
  explicit MappedFile(const File& file);
  explicit MappedFile(const fs::path& path) : MappedFile(File::open_to_read(path)) {}
  MappedFile(MappedFile&& other) noexcept : bytes_(std::exchange(other.bytes_, {})) {}
  MappedFile& operator=(MappedFile&&) = delete;
  ~MappedFile();

  std::string_view bytes() const { return bytes_; }
  // Takes the pages read so far out of this process's resident memory.
  void release_pages() const { release_pages(bytes_); }
  static void release_pages(std::string_view part);  // of some mapped file's bytes

 private:
  std::string_view bytes_;
};

// $TMPDIR, or /tmp. Throws an InputError if it is missing.
fs::path temporary_files_folder();

// A private folder under the system's temporary one, removed with this object.
class TemporaryFolder {
 public:
  explicit TemporaryFolder(std::string_view prefix);
  TemporaryFolder(const TemporaryFolder&) = delete;
  TemporaryFolder& operator=(const TemporaryFolder&) = delete;
  ~TemporaryFolder();

  const fs::path& path() const { return path_; }

 private:
  fs::path path_;
};

// Throws a FileError where the storage does not say, as on an I/O error.
bool path_exists(const fs::path& path);
// For a path that only other machines or users may have: false, too, where it cannot be told.
bool is_visible(const fs::path& path);
// Whether `path` is `folder` or lies under it, going by their names alone.
bool is_within(const fs::path& path, const fs::path& folder);

// The names in a folder, sorted. None if there is no such folder.
std::vector<std::string> list_folder(const fs::path& folder);

std::string read_file(const fs::path& path, int64_t max_bytes);

// Reads UTF-8 or marked UTF-16, and returns UTF-8 without a byte-order mark.
std::string read_text_file(const fs::path& path, int64_t max_bytes);

// Writes and syncs a file that nobody reads yet.
void write_file(const fs::path& path, std::string_view bytes, mode_t mode = 0666);

// Readers see the old content or the new, also after a power cut.
void replace_file(const fs::path& path, const std::function<void(File&)>& write, mode_t mode = 0666);
void write_file_atomically(const fs::path& path, std::string_view bytes, mode_t mode = 0666);

// Removes what replace_file left in `folder` when its process was killed.
void remove_unfinished_files(const fs::path& folder);

// Renames, and syncs the folder that holds the new name.
void rename_durably(const fs::path& from, const fs::path& to);

// Renames a folder. Where the storage can only rename files, as with gcsfuse, it moves them one by one, and
// `from` is the last name to go. That also finishes a move that was cut short.
void move_folder(const fs::path& from, const fs::path& to);
// Returns false if the storage can only rename files.
bool try_rename_folder(const fs::path& from, const fs::path& to);

void sync_folder(const fs::path& path);
void make_folders(const fs::path& path);

// Makes a daemon's state folder and locks it against a second daemon for as long as the result lives.
File lock_state_folder(const fs::path& folder, std::string_view daemon);

template <typename T>
std::string_view bytes_of(const T* data, size_t count) {
  return {reinterpret_cast<const char*>(data), count * sizeof(T)};
}

}  // namespace tlcoord
