#include <string>

#include "common/base/host.h"
#include "tests/support/catch.h"
#include "tests/support/chats.h"
#include "tests/support/programs.h"

namespace tlcoord::test {
namespace {

class Files : public Scratch {
 public:
  // Runs a script in this folder, with the libraries that the programs use.
  void python(const std::string& script) const {
    const fs::path program = python_folder().parent_path() / "../../lib/tlcoord/venv/bin/python";
    const Result result = Process(program, {"-c",
                                            "import csv, gzip, json, os, sys, pyarrow as pa, pyarrow.parquet "
                                            "as pq\nos.chdir(sys.argv[1])\n" +
                                                script,
                                            path()})
                              .wait();
    INFO(result.err);
    REQUIRE(result.code == 0);
  }

  Result tokenize(const std::string& name, const Words& flags = {}, const Environment& extra = {}) const {
    return tlcoord(Words{"tokenize", path() / name, "--tokenizer", tokenizer, "-o", path() / "out"} + flags,
                   extra);
  }

  std::string tokens_of(const std::string& name, const Words& flags = {}) const {
    const Result result = tokenize(name, flags);
    INFO(name << ": " << result.err);
    REQUIRE(result.code == 0);
    return contents(path() / "out");
  }

  std::string refusal_of(const std::string& name) const {
    const Result result = tokenize(name);
    CHECK(result.code == 2);
    return result.err;
  }

  std::string tokenizer = "bytes";
};

}  // namespace

TEST_CASE("CSV, Parquet and compressed files give the tokens that JSONL does", "[light]") {
  const Files files;
  files.python(R"(
rows = [{"id": n, "prompt": f'Row {n}, "é";\n' + "x" * 200, "completion": f" {n}"} for n in range(8000)]
lines = "".join(json.dumps(row) + "\n" for row in rows).encode()
open("a.jsonl", "wb").write(lines)
open("a.jsonl.gz", "wb").write(gzip.compress(lines[:1000]) + gzip.compress(lines[1000:]))
with pa.output_stream("a.json.zst") as out: out.write(json.dumps(rows, indent=1).encode())
with gzip.open("a.csv.gz", "wt", encoding="utf-8-sig", newline="") as out:
    csv.writer(out, delimiter=";").writerows([["Id", "Prompt ", "Completion"], [], *(row.values() for row in rows)])
pq.write_table(pa.Table.from_pylist(rows), "a.parquet", row_group_size=3000)
open("a.txt.gz", "wb").write(gzip.compress(lines))
)");
  const std::string expected = files.tokens_of("a.jsonl");
  for (const char* name : {"a.jsonl.gz", "a.json.zst", "a.csv.gz", "a.parquet"}) {
    CAPTURE(name);
    CHECK((files.tokens_of(name, {"--threads", "2"}) == expected));
  }
  CHECK_THAT(files.refusal_of("a.txt.gz"), has("holds records"));
  CHECK((files.tokens_of("a.txt.gz", {"--format", "text"}) ==
         files.tokens_of("a.jsonl", {"--format", "text"})));

  for (const std::string name : {"a.jsonl.gz", "a.json.zst", "a.parquet"}) {
    fs::resize_file(files / name, fs::file_size(files / name) - 20);
    CHECK_THAT(files.refusal_of(name), has(name + " is damaged or incomplete"));
  }
}

TEST_CASE("chats in a table give the tokens that they give in JSONL, on any number of threads", "[light]") {
  Files files;
  files.tokenizer = write_chat_tokenizer(files, "qwen3");
  files.copy(source_path("tests/chats/chats.jsonl"), "chats.jsonl");
  files.python(R"(
rows = [json.loads(line) for line in open("chats.jsonl")]
rows += [{"messages": [{"role": "user", "content": f"{n} " * 9000}, {"role": "assistant", "content": "A"}]} for n in range(60)]
open("a.jsonl", "w").writelines(json.dumps(row) + "\n" for row in rows)
keys = ["messages", "tools", "chat_template_kwargs"]
pq.write_table(pa.table({key: [row.get(key) for row in rows] for key in keys[::2]} | {"tools": [json.dumps(row.get("tools", [])) for row in rows]}), "a.parquet")
with open("a.tsv", "w", newline="") as out:
    csv.writer(out, delimiter="\t").writerows([keys, *([json.dumps(row[key]) if key in row else "" for key in keys] for row in rows)])
)");
  const std::string expected = files.tokens_of("a.jsonl", {"--threads", "1"});
  CHECK((files.tokens_of("a.parquet", {"--threads", "2"}) == expected));
  CHECK((files.tokens_of("a.tsv", {"--threads", "2"}) == expected));
}

TEST_CASE("a bad row of a table is named", "[light]") {
  const Files files;
  const auto with = [&](const std::string& last) {
    files.write("a.csv", "prompt,completion\r\n\"two\r\nlines\",b\r\n\r\n" + last);
    return files.refusal_of("a.csv");
  };
  CHECK_THAT(with("a,b,c\r\n"), has("a.csv:5: the header has 2 cells, and this row has 3"));
  CHECK_THAT(with("a,\"open\r\nc,d\r\n"), has("a.csv:5: this row is not valid CSV"));
  CHECK_THAT(with("caf\xE9,b\r\n"), has("a.csv:5: this is not UTF-8"));
  CHECK_THAT(with("a,\r\n"), has("a.csv:5: this example has no token to predict"));
  files.write("spaced.csv", "prompt, completion\na, \"b, c\"\n");
  files.write("spaced.jsonl", R"({"prompt": "a", "completion": "b, c"})");
  CHECK(files.tokens_of("spaced.csv") == files.tokens_of("spaced.jsonl"));
  files.write("b.csv", "question,answer\na,b\n");
  CHECK_THAT(files.refusal_of("b.csv"),
             has("b.csv:1: the columns must include") && has("'question', 'answer'"));

  files.python(R"(
pq.write_table(pa.table({"text": ["a"] * 99 + [None]}), "a.parquet")
open("a.json.gz", "wb").write(gzip.compress(b'[{"text": "a"},\n'))
open("a.bin.gz", "wb").write(gzip.compress(b"1234"))
)");
  CHECK_THAT(files.refusal_of("a.parquet"), has("a.parquet, row 100: a row needs"));
  CHECK_THAT(files.refusal_of("a.json.gz"), has("no closing ']'"));
  CHECK_THAT(files.refusal_of("a.bin.gz"), has("unpack it"));
}

TEST_CASE("only what needs Python asks for it, and says how to get it", "[light]") {
  Files files;
  files.tokenizer = write_chat_tokenizer(files, "qwen3");
  files.write("chats.jsonl", chat_line({"Q", "A"}));
  files.write("examples.jsonl", R"({"prompt": "Q", "completion": "A"})");
  const Environment absent = {{"TLCOORD_PYTHON", files / "no-python"}};
  CHECK(files.tokenize("examples.jsonl", {}, absent).code == 0);
  CHECK_THAT(files.tokenize("chats.jsonl", {}, absent).err, has("needs Python, but TLCOORD_PYTHON is"));

  // The user's own packages do not reach our environment.
  files.write("own/jinja2.py", "raise SystemExit(9)");
  CHECK(files.tokenize("chats.jsonl", {}, {{"PYTHONPATH", files / "own"}, {"PYTHONHOME", files / "own"}})
            .code == 0);

  // A copy of the program, as after unpacking the tarball, beside a Python with no libraries.
  files.python("import venv; venv.create('bare', symlinks=True)");
  make_folders(files / "bin");
  fs::create_directory_symlink(python_folder().parent_path().parent_path(), files / "share");
  const fs::path program = files.copy(sibling_program("tlcoord"), "bin/tlcoord");
  const Result result =
      Process(program,
              {"tokenize", files / "chats.jsonl", "--tokenizer", files.tokenizer, "-o", files / "out"},
              {{"PATH", files / "bare/bin"}})
          .wait();
  CHECK(result.code == 2);
  CHECK_THAT(result.err, has("needs the Python library jinja2") &&
                             has("run " + (files / "share/tlcoord/setup-python").string()));
}

}  // namespace tlcoord::test
