#include <poll.h>
#include <sys/socket.h>

#include <list>

#include "common/base/host.h"
#include "common/base/tcp_socket.h"
#include "common/base/time.h"
#include "common/rpc/access_file.h"
#include "tests/support/scripts.h"
#include "tests/support/web.h"

namespace tlcoord::test {
namespace {

const std::string kMarkup = "<img src=x onerror=document.body.remove()>\"\\";
const std::string kEscapedMarkup = "&lt;img src=x onerror=document.body.remove()&gt;";

// Sends the bytes as they are, and returns all that comes back.
std::string send_raw(const Site& site, const std::string& request) {
  TcpSocket socket({"127.0.0.1", site.port});
  REQUIRE(socket.try_connect());
  send(socket.descriptor.get(), request.data(), request.size(), MSG_NOSIGNAL);
  std::string reply(1 << 16, '\0');
  reply.resize(std::max<ssize_t>(0, recv(socket.descriptor.get(), reply.data(), reply.size(), MSG_WAITALL)));
  return reply;
}

// The page as Chromium has built it. No name resolves there, so it reaches nothing but this address.
std::string browse(const Site& site, const std::string& place) {
  const Scratch profile;
  const Result result =
      run_tool({"chromium", "--headless", "--no-sandbox", "--disable-gpu", "--disable-dev-shm-usage",
                "--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
                "--user-data-dir=" + profile.path().string(), "--window-size=1280,900",
                "--virtual-time-budget=500", "--dump-dom", site.link + place});
  INFO(result.err);
  REQUIRE_THAT(result.out, has(R"(class="live")"));
  CHECK_THAT(result.out, !has("<img"));
  return result.out;
}

int count_in(const std::string& text, const std::string& part) {
  int count = 0;
  for (size_t at = text.find(part); at != std::string::npos; at = text.find(part, at + 1)) ++count;
  return count;
}

size_t points_of(const Site& site, const std::string& job) {
  return site.view(job)["history"]["curve"]["points"].size();
}

// Runs a job with two stages through one failure, until it has a curve after it.
std::string train_through_failure(TestCluster& cluster, const Site& site, const JobFolder& job) {
  std::string id = cluster.submit(job, layout(1, 2, 2,
                                              {kEndless, "monitoring.interval=100ms",
                                               "train.validate_every=2", "name='" + kMarkup + "'"}));
  const pid_t victim = cluster.running(id)["ranks"][3]["pid"];
  eventually("a curve",
             [&] { return points_of(site, id) > 1 && !site.view(id)["validation_loss"].is_null(); });
  kill(victim, SIGKILL);
  cluster.running(id, 1);
  const int64_t step = job.last_step();
  eventually("more of it", [&] { return site.metric("tlcoord_job_step{") > step + 2; });
  return id;
}

}  // namespace

TEST_CASE("everything but health needs a token, and the link logs in", "[light]") {
  TestCluster cluster(kWithHttp);
  const Site site(cluster.coordinator());
  const auto bearing = [&](const std::string& file) -> std::map<std::string, std::string> {
    return {{"Authorization", "Bearer " + read_access_file(cluster / file).token}};
  };
  for (const char* path : {"/healthz", "/readyz"}) CHECK(site.get_with(path, {}).status == 200);
  for (const char* path : {"/", "/app.js", "/metrics", "/api/cluster", "/?token=wrong", "/?token="}) {
    INFO(path);
    CHECK(site.get_with(path, {}).status == 401);
    CHECK(site.get_with(path, bearing("state/worker.yaml")).status == 401);
    CHECK(site.get_with(path, bearing("state/client.yaml")).status == 200);
  }
  CHECK(site.get_with("/?token=" + read_access_file(cluster / "state/client.yaml").token, {}).status == 401);
  Page login = site.get_with("/?token=" + site.token, {});
  CHECK(login.status == 303);
  CHECK_THAT(login.headers["Set-Cookie"], !has("Secure"));
  const std::map<std::string, std::string> cookie = {
      {"Cookie", "a=b; " + split(login.headers["Set-Cookie"], ';')[0]}};
  CHECK_THAT(site.get_with("/", cookie).headers["Content-Security-Policy"], has("default-src 'none'"));

  Access holder = read_access_file(cluster / "state/client.yaml");
  holder.token = site.token;
  write_access_file(cluster / "link.yaml", holder);
  CHECK(tlcoord({"drain", "any", "--config", cluster / "link.yaml"}).code == 3);
  tlcoord({"token", "rotate", "dashboard", "--state-dir", cluster / "state"});
  CHECK(site.get_with("/", cookie).status == 401);
}

TEST_CASE("bad requests are refused quickly, and a taken port by name", "[light]") {
  TestCluster cluster(kWithHttp);
  const Site site(cluster.coordinator());
  CHECK_THAT(send_raw(site, "POST /healthz HTTP/1.1\r\nContent-Length: 99999999999\r\n\r\n"), has(" 405 "));
  const auto request_of_size = [](size_t bytes) {
    const std::string start = "GET /healthz HTTP/1.1\r\nPadding: ";
    return start + std::string(bytes - start.size() - 4, 'a') + "\r\n\r\n";
  };
  CHECK_THAT(send_raw(site, request_of_size(8192)), has(" 200 "));
  CHECK_THAT(send_raw(site, request_of_size(8193)), has(" 431 "));
  CHECK_THAT(send_raw(site, request_of_size(40'000)), has(" 431 "));
  CHECK_THAT(send_raw(site, "GET /" + std::string(40'000, 'a')), has(" 414 "));
  CHECK_THAT(send_raw(site, "this is nonsense\r\n\r\n"), has(" 400 "));
  CHECK_THAT(send_raw(site, "GET /healthz HTTP/1.1\r\nRange: bytes=900-999\r\n\r\n"),
             has(" 200 ") && has("ok\n"));
  CHECK(send_raw(site, "GET /healthz HT").empty());
  for (const char* path :
       {"/api/job?job=job-9", "/api/job?job=%FF", "/api/log?job=..&rank=0&attempt=0", "/../state.db"})
    CHECK(site.get(path).status == 404);

  // If these were served 16 at a time, for 3 s each, the client would give up first.
  std::list<TcpSocket> idle;
  while (idle.size() < 400) REQUIRE(idle.emplace_back(HostPort{"127.0.0.1", site.port}).try_connect());
  CHECK(site.get("/healthz").status == 200);

  const Result second = tlcoord({"serve", "--state-dir", cluster / "other", "--listen", "127.0.0.1:0",
                                 "--http", fmt::format("127.0.0.1:{}", site.port)});
  CHECK(second.code == 2);
  CHECK_THAT(second.err, has("Address already in use; choose another --http"));
}

TEST_CASE("a client that keeps sending a byte at a time is dropped after 3 s", "[light]") {
  TestCluster cluster(kWithHttp);
  TcpSocket socket({"127.0.0.1", Site(cluster.coordinator()).port});
  const Time start = Clock::now();
  REQUIRE(socket.try_connect());
  pollfd closed{socket.descriptor.get(), POLLRDHUP, 0};
  while (poll(&closed, 1, 200) == 0 && seconds_since(start) < 25) send(closed.fd, "G", 1, MSG_NOSIGNAL);
  CHECK(seconds_since(start) >= 3);
  CHECK(seconds_since(start) < 25);  // a whole connection may last 30 s
}

TEST_CASE("a reply is compressed for a client that takes gzip, and HEAD gets no body", "[light]") {
  TestCluster cluster(kWithHttp);
  const Site site(cluster.coordinator());
  const std::string script = contents(source_path("coordinator/web/dashboard/job.js"));
  const Page packed =
      site.get_with("/job.js", {{"Authorization", "Bearer " + site.token}, {"Accept-Encoding", "br, gzip"}});
  CHECK(packed.headers.at("Content-Encoding") == "gzip");
  CHECK(std::stoul(packed.headers.at("Content-Length")) < script.size() / 2);
  CHECK(packed.body == script);
  CHECK(send_raw(site, "GET /healthz HTTP/1.1\r\n\r\n").ends_with("\r\n\r\nok\n"));
  const std::string head = send_raw(site, "HEAD /healthz HTTP/1.1\r\n\r\n");
  CHECK_THAT(head,
             has("Content-Length: 3") && has("Cache-Control: no-store") && has("nosniff") && !has("ok\n"));
}

TEST_CASE("metrics pass promtool, and agree with status and the job's own file") {
  TestCluster cluster(kWithHttp);
  cluster.start_worker("a", 4);
  const Site site(cluster.coordinator());
  const JobFolder job;
  const std::string id = train_through_failure(cluster, site, job);
  cluster.submit(ScriptJob("true", 5), {}, {"--wait-for-workers"});

  const Result lint = run_tool(
      {"sh", "-c", R"(promtool check metrics < "$0")", cluster.write("page", site.get("/metrics").body)});
  INFO(lint.out + lint.err);
  CHECK(lint.code == 0);
  for (const auto& [series, value] :
       std::map<std::string, double>{{R"(nodes{state="ready"})", 1},
                                     {R"(node_free_cpu_slots{node="a"})", 0},
                                     {R"(jobs{state="queued"})", 1},
                                     {"queued_jobs", 1},
                                     {"queued_ranks", 5},
                                     {R"(failures_total{cause="signal"})", 1},
                                     {"restarts_total", 1},
                                     {R"(recovery_seconds_bucket{le="+Inf"})", 1},
                                     {"job_ranks", 4}}) {
    INFO(series);
    CHECK(site.metric("tlcoord_" + series).value_or(-1) == value);
  }
  for (const std::string series :
       {"tokens_per_second", "bandwidth_bytes_per_second", "resident_memory_bytes"})
    CHECK(site.metric("tlcoord_job_" + series).value_or(0) > 0);
  const std::optional<double> mfu = site.metric("tlcoord_job_mfu_ratio");
  CHECK((peak_flops_of_core() > 0 ? mfu > 0 && mfu < 1 : !mfu));

  cluster.call({"cancel", id});
  const Json status = cluster.finish(id);
  eventually("the last sample", [&] { return site.metric("tlcoord_job_ranks") == 0; });
  const Json plan = Json::parse(tlcoord(job.command("plan", layout(1, 2, 2), {"--json"})).out);
  const Json memory = std::max(plan["ranks"][0]["memory"]["total"], plan["ranks"][3]["memory"]["total"]);
  for (const auto& [series, value] :
       std::map<std::string, double>{{"job_step{", job.last_step()},
                                     {"job_loss", job.lines().back()["loss"]},
                                     {"job_communicated_bytes_total", status["stats"]["bytes_communicated"]},
                                     {"job_device_memory_bytes", memory},
                                     {"recovery_seconds_sum", status["failures"][0]["recovery_seconds"]}}) {
    INFO(series);
    CHECK(value > 0);
    CHECK_THAT(site.metric("tlcoord_" + series).value_or(0), near(value, 1e-12));
  }
}

TEST_CASE("monitoring.interval and enabled decide what is sampled, and the curve outlives the coordinator") {
  TestCluster cluster(kWithHttp);
  const Process& worker = cluster.start_worker("a", 3);
  Site site(cluster.coordinator());
  const ScriptJob job(
      R"(while :; do i=$((i + 1)); echo "{\"step\": $i, \"loss\": 2, \"tokens_per_second\": 7}" >> $TL_PROGRESS_FILE; sleep 0.02; done)");
  const std::string off = cluster.submit(job, {"monitoring={enabled: false, interval: 100ms}"});
  const std::string seldom = cluster.submit(job, {"monitoring.interval=1h"});
  const std::string often = cluster.submit(job, {"monitoring.interval=100ms"});
  eventually("samples", [&] { return points_of(site, often) >= 20; });
  CHECK(points_of(site, seldom) <= 1);  // as it began to run
  CHECK(points_of(site, off) == 0);
  CHECK(cluster.status(off)["step"] > 0);
  CHECK_THAT(site.get("/metrics").body, has(seldom) && !has(off));
  CHECK(site.metric("tlcoord_job_tokens_per_second{job_id=\"" + often) == 7);

  CHECK(cluster.status(often)["notices"].empty());

  const Json before = site.view(often)["history"]["curve"]["points"];
  worker.signal(SIGSTOP);  // so that the new coordinator has only its stored progress for a while
  cluster.coordinator().signal(SIGTERM);
  cluster.coordinator().wait();
  cluster.start_coordinator();
  const std::string token = site.token;
  site = Site(cluster.coordinator());
  CHECK(site.token == token);
  const std::string later = cluster.submit(job, {}, {"--wait-for-workers"});
  eventually("a look at the jobs", [&] { return site.metric("tlcoord_job_state{job_id=\"" + later) == 1; });
  worker.signal(SIGCONT);
  eventually("new samples", [&] { return points_of(site, often) > before.size() + 5; });
  const Json after = site.view(often)["history"]["curve"]["points"];
  CHECK(std::equal(before.begin(), before.end(), after.begin()));
}

TEST_CASE("every validation reaches the dashboard and the terminal, however seldom the job is sampled") {
  TestCluster cluster(kWithHttp);
  cluster.start_worker("a", 1);
  const Site site(cluster.coordinator());
  const JobFolder job;
  const std::string id = cluster.submit(
      job, {"train.steps=20", "train.validate_every=1", "monitoring.interval=1h", "env.KEY=hf_secret"});
  const std::string shown = cluster.call({"wait", id}).out;
  eventually("the last sample",
             [&] { return site.view(id)["history"]["validation"]["points"].size() == 20; });
  const Json view = site.view(id);
  for (const Json& line : job.lines()) {
    const int step = line["step"];
    CHECK(view["history"]["validation"]["points"][step - 1][1] == line["validation_loss"]);
    CHECK_THAT(shown,
               has(fmt::format("loss {:.4f} at step {}\n", line["validation_loss"].get<double>(), step)));
  }
  const Json last = job.lines().back();
  for (const char* key : {"epoch", "lr", "grad_norm"}) CHECK(view[key] == last[key]);
  CHECK_THAT(shown, has(fmt::format("epoch {:.2f}  lr {:.2e}  grad norm {:.3f}", last["epoch"].get<double>(),
                                    last["lr"].get<double>(), last["grad_norm"].get<double>())));
  CHECK_THAT(view.dump(), has("train.validate_every") && !has("hf_secret"));
}

TEST_CASE("monitoring.interval gets a notice where nothing samples") {
  CHECK_THAT(ScriptJob("true").run({"monitoring.interval=5s"}).err, has("only --http samples jobs"));
}

TEST_CASE("a draining node shows what still runs there, and its job then shows as waiting") {
  TestCluster cluster(kWithHttp);
  cluster.start_worker("a", 3);
  const Site site(cluster.coordinator());
  const ScriptJob job("trap '' TERM; echo up > up; until [ -e go ]; do sleep 0.02; done; exit 143");
  cluster.submit(job, {"fault_tolerance={grace_period: 10m, max_restarts: 1}"});
  job.line_in("up");
  cluster.call({"drain", "a"});
  const auto view = [&] { return Json::parse(site.get("/api/cluster").body); };
  CHECK(view()["nodes"][0]["used_cpu_slots"] == 1);
  CHECK(view()["active"][0]["is_waiting"] == false);
  job.write("go", "");
  eventually("the queue", [&] { return view()["active"][0]["is_waiting"] == true; });
  CHECK(view()["nodes"][0]["used_cpu_slots"] == 0);
  CHECK(site.metric("tlcoord_queued_jobs") == 1);
}

TEST_CASE("a step's parts add up to its time, and only a pipeline has a bubble") {
  TestCluster cluster(kWithHttp);
  cluster.start_worker("a", 2);
  const Site site(cluster.coordinator());
  const int stages = GENERATE(1, 2);
  const JobFolder job;
  const std::string id = cluster.submit(job, layout(2 / stages, 1, stages));
  cluster.finish(id);
  const Json time = site.view(id)["step_time"];
  REQUIRE(std::ssize(time) == stages);
  CHECK(time[0][0] > 0);
  CHECK(time[0][stages] > 0);
  if (stages == 1) CHECK(time[0][2] == 0);
  if (stages == 1) return;
  // The first stage is then rank 0 alone, which also times the steps.
  double seconds = 0;
  for (const Json& line : job.lines()) seconds += line["step_seconds"].get<double>() / job.lines().size();
  const double parts = time[0][0].get<double>() + time[0][1].get<double>() + time[0][2].get<double>();
  CHECK((parts <= seconds && parts > seconds / 2));
}

TEST_CASE("the dashboard shows the cluster and a job in Chromium, with names and logs as text") {
  if (run_tool({"chromium", "--version"}).code != 0) {
    REQUIRE(run_tool({"grep", "-qx", "ID=debian", "/etc/os-release"}).code != 0);
    return skip("there is no chromium, which scripts/test installs only on Debian");
  }
  TestCluster cluster(kWithHttp);
  cluster.start_worker("a", 4);
  const Site site(cluster.coordinator());
  const JobFolder job;
  const std::string trained = train_through_failure(cluster, site, job);
  cluster.call({"cancel", trained});
  cluster.finish(trained);
  const ScriptJob failing("printf '\\033[1m%s\\n' \"$SAID\" >&2; exit 3");
  const std::string failed =
      cluster.submit(failing, {"env.SAID=" + kMarkup, "fault_tolerance.max_restarts=0"});
  cluster.finish(failed);
  cluster.call({"logs", failed});  // returns once they have arrived
  cluster.submit(failing, {"resources.world_size=9"}, {"--wait-for-workers"});

  CHECK_THAT(browse(site, ""),
             has(kEscapedMarkup) && has("pill ready") && has("pill queued") && has("9 CPU slots"));
  const std::string page = browse(site, "#job=" + trained);
  CHECK_THAT(page, has("<h1>" + kEscapedMarkup) && has("4 ranks: dp 1 × pp 2 × tp 2") && has("stage 1") &&
                       has("rank 3 on a") && has("SIGKILL") && has("attempt 1, on a") &&
                       has(R"(<g class="validation")") && has("Gradient norm") && has(">Epoch<") &&
                       has("lowest: ") && has("train.validate_every</td>"));
  CHECK(count_in(page, R"(class="cell stopped")") == 4);
  CHECK(count_in(page, R"(<polyline class="curve")") == 6);
  CHECK(count_in(page, R"(<line class="restart")") == 5);
  const std::string second =
      cluster.submit(job, {"output=other", "train.steps=4", "train.optimizer.lr=0.0123"});
  cluster.finish(second);
  eventually("its last sample", [&] { return points_of(site, second) > 0; });
  const std::string compared = browse(site, fmt::format("#compare={},{},job-99", trained, second));
  CHECK_THAT(compared, has(kEscapedMarkup) && has("train.optimizer.lr</td>") && has(">0.0123<") &&
                           !has("train.seed") && has("banner failed"));
  for (const char* line : {R"(<g class="tone-0")", R"(<g class="tone-1")"})
    CHECK(count_in(compared, line) == 5);
  CHECK_THAT(browse(site, "#job=" + failed),
             has("cell failed") && has("standard error</div><pre>" + kEscapedMarkup));
}

TEST_CASE("the auxiliary loss and the experts' loads reach status, the metrics and the dashboard") {
  TestCluster cluster(kWithHttp);
  cluster.start_worker("a", 1);
  const Site site(cluster.coordinator());
  const JobFolder job("mixtral");
  const std::string id = cluster.submit(job, {kEndless, "monitoring.interval=100ms"});
  eventually("a curve", [&] { return points_of(site, id) > 1; });
  cluster.call({"cancel", id});
  const Json status = cluster.finish(id);
  eventually("the last sample", [&] { return site.metric("tlcoord_job_ranks") == 0; });
  for (const std::string key : {"aux_loss", "max_expert_load", "min_expert_load"}) {
    const double value = job.lines().back().at(key);
    CHECK(status.at(key) == value);
    CHECK_THAT(site.metric("tlcoord_job_" + key).value_or(-1), near(value, 1e-12));
  }
  CHECK_THAT(cluster.call({"status", id}).out, has("aux loss"));
  if (run_tool({"chromium", "--version"}).code != 0)
    return skip("there is no chromium, which scripts/test installs only on Debian");
  const std::string page = browse(site, "#job=" + id);
  CHECK_THAT(page, has("Auxiliary loss") && has("busiest expert") && has("idlest expert"));
}

TEST_CASE("run --http serves its job") {
  const JobFolder job;
  Process run("tlcoord", job.command("run", {kEndless}, kWithHttp));
  const Site site(run);
  eventually("a step", [&] { return site.metric("tlcoord_job_step{") > 0; });
  CHECK(site.view("job-1")["state"] == "running");
  run.signal(SIGTERM);
  CHECK(run.wait().code == 1);
}

}  // namespace tlcoord::test
