// tlkeeper: runs one rank of a user's program for a worker. Every descendant of the program stays its
// descendant, and it ends them all before it exits, also when the worker has been killed. It also serves
// sessions.

#include <sys/prctl.h>
#include <unistd.h>

#include "common/base/process_table.h"
#include "common/base/text.h"
#include "worker/keeper/exec_session.h"
#include "worker/keeper/file_sessions.h"
#include "worker/keeper/keeper.h"

namespace tlcoord {
namespace {

// The worker learns how an unpacking went from the exit status and the error.
ExitStatus serve_session(const v1::SessionOrders& orders, RankChannel& worker) {
  v1::FromRank last;
  v1::SessionEnd& end = *last.mutable_session()->mutable_end();
  ExitStatus status = kExitOk;
  try {
    if (orders.has_exec()) end.set_exit_code(run_exec_session(orders.exec(), worker));
    if (orders.has_download()) send_written_files(orders.folder(), orders.download().path(), worker);
    if (orders.has_unpack()) unpack_folder(orders.folder(), worker);
  } catch (const std::exception& error) {
    kill_descendants();
    fmt::print(stderr, "{}\n", error.what());
    status = exit_status_for(error);
    end.set_exit_code(status);
    end.set_error(printable(error.what()));
  }
  if (!orders.has_unpack()) worker.send(last);
  return status;
}

[[noreturn]] void run() {
  RankChannel worker("tlkeeper");
  prctl(PR_SET_PDEATHSIG, 0);  // the channel tells of the worker's death, and leaves time to clean up
  adopt_orphans();
  const std::optional<v1::ToRank> first = worker.receive();
  if (!first) _exit(kExitNoAccess);
  if (first->has_session()) _exit(serve_session(first->session().start(), worker));
  v1::FromRank last;
  try {
    *last.mutable_program_end() = Keeper(worker, first->start()).run();
  } catch (const std::exception& error) {
    kill_descendants();
    const bool is_bad_input = dynamic_cast<const InputError*>(&error) != nullptr &&
                              dynamic_cast<const FileError*>(&error) == nullptr;
    last.mutable_exit_reason()->set_kind(is_bad_input ? v1::ExitReason::BAD_INPUT : v1::ExitReason::INTERNAL);
    last.mutable_exit_reason()->set_message(printable(error.what()));
  }
  worker.send(last);
  _exit(last.has_program_end() ? kExitOk : kExitFailed);  // the State server's thread may still be at work
}

}  // namespace
}  // namespace tlcoord

int main() {
  try {
    tlcoord::run();
  } catch (const std::exception& error) {
    fmt::print(stderr, "tlkeeper: {}\n", error.what());
    return tlcoord::exit_status_for(error);
  }
}
