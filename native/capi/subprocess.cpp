#include "capi/subprocess.h"

#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <chrono>
#include <cstring>

namespace matmill::capi {
namespace {

constexpr std::size_t KEPT_BYTES = 1000;

// In a process group of its own, with all its output going to `output`. Returns an error number.
int spawn(const std::vector<std::string>& arguments, int output, pid_t& child) {
  std::vector<char*> pointers;
  for (const std::string& argument : arguments) pointers.push_back(const_cast<char*>(argument.c_str()));
  pointers.push_back(nullptr);

  posix_spawn_file_actions_t files;
  posix_spawn_file_actions_init(&files);
  for (int stream : {STDOUT_FILENO, STDERR_FILENO}) posix_spawn_file_actions_adddup2(&files, output, stream);
  posix_spawn_file_actions_addopen(&files, STDIN_FILENO, "/dev/null", O_RDONLY, 0);

  posix_spawnattr_t attributes;
  sigset_t none, all;
  sigemptyset(&none), sigfillset(&all);
  posix_spawnattr_init(&attributes);
  posix_spawnattr_setsigmask(&attributes, &none);
  posix_spawnattr_setsigdefault(&attributes, &all);
  posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETPGROUP | POSIX_SPAWN_SETSIGMASK | POSIX_SPAWN_SETSIGDEF);

  const int error = posix_spawn(&child, pointers[0], &files, &attributes, pointers.data(), environ);
  posix_spawnattr_destroy(&attributes);
  posix_spawn_file_actions_destroy(&files);
  return error;
}

// Keeps the end of the child's output, and reaps it. Returns false if the time ran out first.
bool follow(pid_t child, int output, double seconds, std::string& text) {
  const auto start = std::chrono::steady_clock::now();
  pollfd readable{output, POLLIN, 0};
  while (std::chrono::steady_clock::now() - start < std::chrono::duration<double>(seconds)) {
    if (readable.fd < 0 && waitpid(child, nullptr, WNOHANG) != 0) return true;  // fails if the host ignores SIGCHLD
    if (poll(&readable, 1, 10) <= 0) continue;
    char buffer[4096];
    const ssize_t count = read(output, buffer, sizeof buffer);
    if (count == 0 || (count < 0 && errno != EINTR)) readable.fd = -1;
    text.append(buffer, std::max<ssize_t>(count, 0));
    text.erase(0, std::max(text.size(), KEPT_BYTES) - KEPT_BYTES);
  }
  return false;
}

}  // namespace

std::string run_subprocess(const std::vector<std::string>& arguments, double seconds) {
  int ends[2];
  if (pipe2(ends, O_CLOEXEC) != 0) return std::string("no pipe could be made: ") + std::strerror(errno);
  pid_t child;
  const int error = spawn(arguments, ends[1], child);
  close(ends[1]);
  std::string output;
  const bool ended = error || follow(child, ends[0], seconds, output);
  close(ends[0]);
  if (error) return arguments[0] + " could not be started: " + std::strerror(error);

  if (!ended) {
    kill(-child, SIGKILL);
    while (waitpid(child, nullptr, 0) < 0 && errno == EINTR) continue;
    return "it was stopped after " + std::to_string(int(seconds)) + " s";
  }
  output.erase(output.find_last_not_of(" \n") + 1);
  return output.empty() ? arguments[0] + " gave no reason" : output;
}

}  // namespace matmill::capi
