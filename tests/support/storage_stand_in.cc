// storage_stand_in FOLDER TRAITS [FUSE OPTIONS]: mounts a FUSE file system over FOLDER, in a mount namespace
// of its own. It passes everything through to FOLDER, but has each trait for which a file exists in TRAITS:
//   full, read-only   writes fail with ENOSPC or EROFS
//   small             it reports 64 KiB free
//   gcsfuse           it renames no folder and makes no hard link, as on a flat bucket
//   mountpoint        it renames nothing and reopens no file for writing, as Mountpoint for S3
//   io-errors         looking up the name that the trait's file holds fails with EIO
//   hung              looking up that name blocks

#define FUSE_USE_VERSION 31

#include <dirent.h>
#include <fuse.h>
#include <sched.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <filesystem>
#include <fstream>
#include <vector>

namespace {

int root = -1;
const char* traits = nullptr;

bool has(const char* trait) { return std::filesystem::exists(std::filesystem::path(traits) / trait); }

bool strikes(const char* trait, const char* path) {
  std::string name;
  return std::ifstream(std::filesystem::path(traits) / trait) >> name &&
         std::filesystem::path(path).filename() == name;
}

const char* relative(const char* path) { return path[1] == '\0' ? "." : path + 1; }
int result(ssize_t value) { return value < 0 ? -errno : static_cast<int>(value); }
int refusal_to_change() { return has("read-only") ? -EROFS : 0; }
int refusal_to_grow() { return has("full") ? -ENOSPC : refusal_to_change(); }

int get_attributes(const char* path, struct stat* status, fuse_file_info* file) {
  if (file != nullptr) return result(fstat(static_cast<int>(file->fh), status));
  while (strikes("hung", path)) usleep(10'000);
  return strikes("io-errors", path) ? -EIO
                                    : result(fstatat(root, relative(path), status, AT_SYMLINK_NOFOLLOW));
}

int create_file(const char* path, mode_t mode, fuse_file_info* file) {
  if ((file->flags & O_CREAT) != 0 && refusal_to_grow() != 0) return refusal_to_grow();
  const int fd = openat(root, relative(path), file->flags, mode);
  file->fh = fd;
  return fd < 0 ? -errno : 0;
}

int open_file(const char* path, fuse_file_info* file) {
  const bool writes = (file->flags & O_ACCMODE) != O_RDONLY;
  if (writes && has("mountpoint")) return -EPERM;
  return writes && refusal_to_change() != 0 ? refusal_to_change() : create_file(path, 0, file);
}

int rename_entry(const char* from, const char* to, unsigned flags) {
  struct stat status {};
  fstatat(root, relative(from), &status, AT_SYMLINK_NOFOLLOW);
  if (has("mountpoint")) return -ENOSYS;
  if (has("gcsfuse") && S_ISDIR(status.st_mode)) return -EMFILE;
  return refusal_to_change() != 0 ? refusal_to_change()
                                  : result(renameat2(root, relative(from), root, relative(to), flags));
}

int list(const char* path, void* entries, fuse_fill_dir_t add, off_t, fuse_file_info*, fuse_readdir_flags) {
  DIR* folder = fdopendir(openat(root, relative(path), O_RDONLY | O_DIRECTORY));
  if (folder == nullptr) return -ENOENT;
  while (const dirent* entry = readdir(folder)) add(entries, entry->d_name, nullptr, 0, {});
  return closedir(folder);
}

fuse_operations operations() {
  fuse_operations all{};
  all.init = [](fuse_conn_info*, fuse_config* config) -> void* {
    config->use_ino = config->hard_remove = 1;
    std::puts("mounted");
    std::fflush(stdout);
    return nullptr;
  };
  all.getattr = get_attributes;
  all.create = create_file;
  all.open = open_file;
  all.rename = rename_entry;
  all.readdir = list;
  all.read = [](const char*, char* data, size_t size, off_t offset, fuse_file_info* file) {
    return result(pread(static_cast<int>(file->fh), data, size, offset));
  };
  all.write = [](const char*, const char* data, size_t size, off_t offset, fuse_file_info* file) {
    return refusal_to_grow() != 0 ? refusal_to_grow()
                                  : result(pwrite(static_cast<int>(file->fh), data, size, offset));
  };
  all.truncate = [](const char*, off_t size, fuse_file_info* file) {
    return file == nullptr ? -ENOSYS : result(ftruncate(static_cast<int>(file->fh), size));
  };
  all.release = [](const char*, fuse_file_info* file) { return close(static_cast<int>(file->fh)); };
  all.mkdir = [](const char* path, mode_t mode) {
    return refusal_to_grow() != 0 ? refusal_to_grow() : result(mkdirat(root, relative(path), mode));
  };
  all.unlink = [](const char* path) {
    return refusal_to_change() != 0 ? refusal_to_change() : result(unlinkat(root, relative(path), 0));
  };
  all.rmdir = [](const char* path) {
    return refusal_to_change() != 0 ? refusal_to_change()
                                    : result(unlinkat(root, relative(path), AT_REMOVEDIR));
  };
  all.link = [](const char* from, const char* to) {
    return has("gcsfuse") || has("mountpoint") ? -ENOSYS
                                               : result(linkat(root, relative(from), root, relative(to), 0));
  };
  all.statfs = [](const char*, struct statvfs* space) {
    fstatvfs(root, space);
    if (has("small")) space->f_bfree = space->f_bavail = (64 << 10) / space->f_frsize;
    return 0;
  };
  return all;
}

}  // namespace

int main(int argc, char** argv) {
  if (argc < 3 || unshare(CLONE_NEWNS) != 0) return 2;
  root = open(argv[1], O_RDONLY | O_DIRECTORY);
  traits = argv[2];
  std::vector<char*> words = {argv[0], argv[1]};
  words.insert(words.end(), argv + 3, argv + argc);
  const fuse_operations all = operations();
  return fuse_main(static_cast<int>(words.size()), words.data(), &all, nullptr);
}
