// An upload is untrusted.

#include "common/archive/archive.h"
#include "common/archive/folder_writer.h"
#include "common/base/frames.h"
#include "tests/support/catch.h"
#include "tests/support/scratch.h"

namespace tlcoord::test {
namespace {

v1::FilePiece file(const std::string& path, const std::string& link_target = "") {
  v1::FilePiece piece;
  piece.set_path(path);
  piece.set_link_target(link_target);
  if (link_target.empty()) piece.set_data("content");
  return piece;
}

std::string archive_of(const std::vector<v1::FilePiece>& pieces) {
  std::string archive = make_archive("/", {});
  for (const v1::FilePiece& piece : pieces) archive += make_frame(piece.SerializeAsString());
  return archive;
}

void unpack(std::string_view archive, const fs::path& folder) {
  FolderWriter writer(folder);
  read_archive(archive, std::bind_front(&FolderWriter::add, &writer));
  writer.finish();
}

}  // namespace

TEST_CASE("an archive gives back its files, and depends on nothing but them") {
  const Scratch from;
  const std::string large(3 << 20, 'x');
  from.write("a b/large", large);
  from.write("empty", "");
  fs::permissions(from.write("run.sh", "#!/bin/sh"), fs::perms::owner_all | fs::perms::set_uid);
  fs::create_symlink("/shared/data", from / "data");
  const std::string archive = make_archive(from.path(), {"run.sh", "data", "empty", "a b/large", "deleted"});
  fs::last_write_time(from / "empty", fs::file_time_type::clock::now() - std::chrono::hours(1));
  CHECK((make_archive(from.path(), {"a b/large", "data", "empty", "run.sh"}) == archive));

  const Scratch to;
  unpack(archive, to.path());
  CHECK(list_folder(to.path()) == std::vector<std::string>{"a b", "data", "empty", "run.sh"});
  CHECK((contents(to / "a b/large") == large));
  CHECK(fs::read_symlink(to / "data") == "/shared/data");
  CHECK((fs::status(to / "run.sh").permissions() & (fs::perms::owner_exec | fs::perms::set_uid)) ==
        fs::perms::owner_exec);
}

TEST_CASE("no archive writes outside its folder") {
  const Scratch scratch;
  const std::string outside = scratch.path();
  const std::vector<v1::FilePiece> pieces =
      GENERATE_REF(values<std::vector<v1::FilePiece>>({{file("../escaped")},
                                                       {file(outside + "/escaped")},
                                                       {file("a/../../escaped")},
                                                       {file("")},
                                                       {file(std::string("a\0b", 3))},
                                                       {file("link", outside), file("link/escaped")},
                                                       {file("link", outside + "/escaped"), file("")},
                                                       {file(std::string(5000, 'x'))}}));
  CHECK_THROWS_AS(unpack(archive_of(pieces), scratch / "checked"), InputError);

  // As for a download, whose pieces come from a worker and not from an archive.
  FolderWriter writer(scratch / "unchecked");
  CHECK_THROWS_AS(std::ranges::for_each(pieces, std::bind_front(&FolderWriter::add, &writer)), InputError);
  CHECK(!fs::exists(scratch / "escaped"));
}

TEST_CASE("a damaged or oversized archive is refused") {
  const Scratch scratch;
  const std::string good = archive_of({file("a")});
  CHECK_THROWS_WITH(unpack(good.substr(0, good.size() - 1), scratch.path()), has("damaged"));
  CHECK_THROWS_WITH(unpack("PK" + good, scratch.path()), has("format version"));
  CHECK_THROWS_WITH(unpack(archive_of({file("a"), file("a")}), scratch.path()), has("twice"));
  std::vector<v1::FilePiece> many;
  for (int index = 0; index <= kMaxUploadFiles; ++index) many.push_back(file(std::to_string(index)));
  CHECK_THROWS_WITH(read_archive(archive_of(many), [](const v1::FilePiece& /*piece*/) {}), has("50,000"));
}

TEST_CASE("a version 1 upload opens whole") {
  const Scratch scratch;
  unpack(contents(source_path("tests/fixtures/upload-v1/archive")), scratch.path());
  CHECK(contents(scratch / "tools/run.sh") == "echo hello\n");
  CHECK(fs::read_symlink(scratch / "link") == "tools/run.sh");
}

}  // namespace tlcoord::test
