#pragma once

#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <string>

namespace xfer::test {

/// `xfer store serve`, at the same port each time.
class DirectoryProcess {
 public:
  DirectoryProcess(const std::string& address, const std::string& lease,
                   const std::string& token = "") {
    const std::string setting = "XFER_HEARTBEAT_TIMEOUT=" + lease;
    const std::string secret = "XFER_TOKEN=" + token;
    const std::array environment = {setting.c_str(), token.empty() ? nullptr : secret.c_str(),
                                    static_cast<const char*>(nullptr)};
    pid_ = ::fork();
    if (pid_ != 0) return;
    ::prctl(PR_SET_PDEATHSIG, SIGKILL);
    ::execle(XFER_COMMAND, "xfer", "store", "serve", "--listen", address.c_str(), nullptr,
             environment.data());
    std::_Exit(127);
  }
  DirectoryProcess(const DirectoryProcess&) = delete;
  DirectoryProcess& operator=(const DirectoryProcess&) = delete;
  ~DirectoryProcess() {
    ::kill(pid_, SIGKILL);
    ::waitpid(pid_, nullptr, 0);
  }

  pid_t pid() const { return pid_; }

 private:
  pid_t pid_;
};

}  // namespace xfer::test
