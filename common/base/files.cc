#include "common/base/files.h"

#include <iconv.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <memory>

#include "common/base/hash.h"
#include "common/base/text.h"
#include "common/base/units.h"

namespace tlcoord {
namespace {

constexpr std::string_view kDraftExtension = ".tlcoord-partial";

std::string from_utf16(std::string bytes, const fs::path& path) {
  const std::unique_ptr<void, decltype(&iconv_close)> converter(iconv_open("UTF-8", "UTF-16"), iconv_close);
  std::string text(2 * bytes.size(), '\0');
  char* in = bytes.data();
  char* out = text.data();
  size_t in_left = bytes.size();
  size_t out_left = text.size();
  iconv(converter.get(), &in, &in_left, &out, &out_left);
  if (in_left > 0) throw InputError("{}: is not valid UTF-16; save it as UTF-8", path.string());
  text.resize(text.size() - out_left);
  return text;
}

}  // namespace

Descriptor::~Descriptor() {
  if (fd_ >= 0) close(fd_);
}

FileError::FileError(std::string_view action, const fs::path& path, int code)
    : InputError("cannot {} {}: {}", action, path.string(), std::generic_category().message(code)),
      code_(code),
      path_(path),
      is_read_(action == "read" || action == "list" || action == "look up" || action == "map") {}

bool FileError::may_pass() const {
  return code_ == EIO || code_ == ESTALE || code_ == ETIMEDOUT || code_ == ENOTCONN || code_ == ENOMEM;
}

File::File(fs::path path, int flags, mode_t mode)
    : path_(std::move(path)), descriptor_(open(path_.c_str(), flags | O_CLOEXEC, mode)) {
  if (!descriptor_.is_open())
    throw FileError((flags & O_ACCMODE) == O_RDONLY ? "read" : "write", path_, errno);
}

File File::open_to_read(const fs::path& path) {
  File file(path, O_RDONLY | O_NONBLOCK);
  struct stat status {};
  if (fstat(file.fd(), &status) != 0) throw FileError("read", path, errno);
  if (S_ISDIR(status.st_mode)) throw FileError("read", path, EISDIR);
  if (!S_ISREG(status.st_mode))
    throw InputError("{} is a pipe or a device; give a regular file", path.string());
  return file;
}

File File::in_memory(const std::string& name) {
  Descriptor memory(memfd_create(name.c_str(), MFD_CLOEXEC));
  if (!memory.is_open()) throw FileError("create", name, errno);
  return {name, std::move(memory)};
}

void File::write(std::string_view bytes) {
  while (!bytes.empty()) {
    const ssize_t written = TEMP_FAILURE_RETRY(::write(fd(), bytes.data(), bytes.size()));
    if (written < 0) throw FileError("write", path_, errno);
    bytes.remove_prefix(written);
  }
}

void File::write_at(int64_t offset, std::string_view bytes) {
  while (!bytes.empty()) {
    const ssize_t written = TEMP_FAILURE_RETRY(pwrite(fd(), bytes.data(), bytes.size(), offset));
    if (written < 0) throw FileError("write", path_, errno);
    bytes.remove_prefix(written);
    offset += written;
  }
}

std::string File::read_at(int64_t offset, int64_t max_bytes) const {
  std::string bytes(std::clamp<int64_t>(size() - offset, 0, max_bytes), '\0');
  int64_t filled = 0;
  while (filled < std::ssize(bytes)) {
    const ssize_t got =
        TEMP_FAILURE_RETRY(pread(fd(), &bytes[filled], bytes.size() - filled, offset + filled));
    if (got < 0) throw FileError("read", path_, errno);
    if (got == 0) break;
    filled += got;
  }
  bytes.resize(filled);
  return bytes;
}

void File::truncate(int64_t size) {
  if (ftruncate(fd(), size) != 0) throw FileError("write", path_, errno);
}

void File::sync() {
  if (fsync(fd()) != 0) throw FileError("write", path_, errno);
}

bool File::try_lock() {
  if (flock(fd(), LOCK_EX | LOCK_NB) == 0) return true;
  if (errno == EWOULDBLOCK) return false;
  throw FileError("lock", path_, errno);
}

int64_t File::size() const {
  struct stat status {};
  if (fstat(fd(), &status) != 0) throw FileError("read", path_, errno);
  return status.st_size;
}

MappedFile::MappedFile(const File& file) {
  const size_t size = file.size();
  if (size == 0) return;
  void* data = mmap(nullptr, size, PROT_READ, MAP_SHARED, file.fd(), 0);
  if (data == MAP_FAILED) throw FileError("map", file.path(), errno);
  bytes_ = {static_cast<const char*>(data), size};
}

MappedFile::~MappedFile() {
  if (!bytes_.empty()) munmap(const_cast<char*>(bytes_.data()), bytes_.size());
}

void MappedFile::release_pages(std::string_view part) {
  if (part.empty()) return;
  const size_t into_page = reinterpret_cast<uintptr_t>(part.data()) % getpagesize();
  madvise(const_cast<char*>(part.data() - into_page), into_page + part.size(), MADV_DONTNEED);
}

fs::path temporary_files_folder() {
  std::error_code error;
  fs::path parent = fs::temp_directory_path(error);
  if (error) {
    const char* stated = std::getenv("TMPDIR");
    throw InputError("cannot use the temporary folder {}: {}; create it, or set TMPDIR to one that exists",
                     stated != nullptr ? stated : "/tmp", error.message());
  }
  return parent;
}

TemporaryFolder::TemporaryFolder(std::string_view prefix) {
  std::string name = temporary_files_folder() / fmt::format("{}-XXXXXX", prefix);
  if (mkdtemp(name.data()) == nullptr) throw FileError("create", name, errno);
  path_ = name;
}

TemporaryFolder::~TemporaryFolder() {
  std::error_code ignored;
  fs::remove_all(path_, ignored);
}

bool path_exists(const fs::path& path) {
  if (is_visible(path)) return true;
  if (errno == ENOENT || errno == ENOTDIR) return false;
  throw FileError("look up", path, errno);
}

bool is_visible(const fs::path& path) { return access(path.c_str(), F_OK) == 0; }

bool is_within(const fs::path& path, const fs::path& folder) {
  return std::mismatch(folder.begin(), folder.end(), path.begin(), path.end()).first == folder.end();
}

std::vector<std::string> list_folder(const fs::path& folder) {
  std::vector<std::string> names;
  std::error_code error;
  for (fs::directory_iterator at(folder, error), end; !error && at != end; at.increment(error))
    names.push_back(at->path().filename());
  if (error && error.value() != ENOENT && error.value() != ENOTDIR)
    throw FileError("list", folder, error.value());
  std::sort(names.begin(), names.end());
  return names;
}

std::string read_file(const fs::path& path, int64_t max_bytes) {
  const File file = File::open_to_read(path);
  if (file.size() > max_bytes) {
    throw InputError("{} is {}, over the limit of {} for such a file", path.string(),
                     format_size(file.size()), format_size(max_bytes));
  }
  return file.read_at(0, max_bytes);
}

std::string read_text_file(const fs::path& path, int64_t max_bytes) {
  std::string text = read_file(path, max_bytes);
  if (has_utf16_mark(text)) text = from_utf16(text, path);
  if (text.starts_with(kByteOrderMark)) text.erase(0, kByteOrderMark.size());
  const size_t bad = std::min(find_invalid_utf8(text), text.find('\0'));
  if (bad != std::string::npos) {
    throw InputError("{}:{}: this is not UTF-8 text; save the file as UTF-8", path.string(),
                     line_at(text, bad));
  }
  return text;
}

void write_file(const fs::path& path, std::string_view bytes, mode_t mode) {
  File file = File::create(path, mode);
  file.write(bytes);
  file.sync();
}

void replace_file(const fs::path& path, const std::function<void(File&)>& write, mode_t mode) {
  const fs::path draft = fmt::format("{}.{}{}", path.string(), random_hex(1), kDraftExtension);
  try {
    File file = File::create(draft, mode);
    write(file);
    file.sync();
    rename_durably(draft, path);
  } catch (const Error&) {
    unlink(draft.c_str());
    throw;
  }
}

void write_file_atomically(const fs::path& path, std::string_view bytes, mode_t mode) {
  replace_file(
      path, [&](File& file) { file.write(bytes); }, mode);
}

void remove_unfinished_files(const fs::path& folder) {
  std::error_code ignored;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder, ignored)) {
    if (entry.path().extension() == kDraftExtension) fs::remove(entry.path(), ignored);
  }
}

void rename_durably(const fs::path& from, const fs::path& to) {
  if (rename(from.c_str(), to.c_str()) != 0) throw FileError("create", to, errno);
  sync_folder(fs::absolute(to).parent_path());
}

bool try_rename_folder(const fs::path& from, const fs::path& to) {
  try {
    rename_durably(from, to);
    return true;
  } catch (const FileError& error) {
    constexpr std::array kUnsupported = {EMFILE, EXDEV, EOPNOTSUPP, ENOSYS};  // the first is gcsfuse's
    if (std::ranges::count(kUnsupported, error.code()) == 0) throw;
    return false;
  }
}

void move_folder(const fs::path& from, const fs::path& to) {
  if (!path_exists(to) && try_rename_folder(from, to)) return;
  make_folders(to);
  for (const std::string& name : list_folder(from)) {
    if (fs::is_directory(fs::symlink_status(from / name))) {
      move_folder(from / name, to / name);
    } else {
      rename_durably(from / name, to / name);
    }
  }
  if (rmdir(from.c_str()) != 0) throw FileError("remove", from, errno);
  sync_folder(fs::absolute(from).parent_path());
}

void sync_folder(const fs::path& path) { File(path, O_RDONLY | O_DIRECTORY).sync(); }

void make_folders(const fs::path& path) {
  std::error_code error;
  fs::create_directories(path, error);
  if (error) throw FileError("create the folder", path, error.value());
}

File lock_state_folder(const fs::path& folder, std::string_view daemon) {
  make_folders(folder);
  File lock(folder / fmt::format("{}.lock", daemon), O_RDWR | O_CREAT, 0600);
  if (!lock.try_lock()) {
    throw InputError("another {} is using {}; stop it, or give this one its own --state-dir", daemon,
                     folder.string());
  }
  return lock;
}

}  // namespace tlcoord
