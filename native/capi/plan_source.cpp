#include "capi/plan_source.h"

#include <dlfcn.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <fstream>

#include "capi/failure.h"
#include "capi/subprocess.h"

namespace matmill::capi {
namespace {

namespace fs = std::filesystem;
using Programs = std::vector<std::unique_ptr<const Program>>;

constexpr const char* REMEDY =
    "; store its plans with `matmill c-library DIR --shapes FILE` on a machine with this GPU, where FILE may be what "
    "this program logs under MATMILL_RECORD=FILE";

// Found at load, as the library may have been named by a relative path.
const fs::path OWN_FOLDER = [] {
  Dl_info library;
  std::error_code ignored;
  const bool found = dladdr(reinterpret_cast<void*>(&find_programs), &library);
  return fs::weakly_canonical(found ? library.dli_fname : "", ignored).parent_path() / "matmill";
}();

// The file `planner`, which `matmill c-library` writes, has one of these to a line, after its format and version.
struct Planner {
  std::string build;  // tells apart the plans of different releases and compilers
  double seconds = 0;
  std::vector<std::string> command;

  Planner() {
    std::ifstream file(OWN_FOLDER / "planner");
    std::string line;
    if (!std::getline(file, line) || line != "matmill planner 1") return;
    std::getline(file, build);
    file >> seconds >> std::ws;
    while (std::getline(file, line)) command.push_back(line);
  }

  // Returns why it could not write the plans, or nothing.
  std::string run(const fs::path& folder, const std::vector<Request>& requests, const driver::Properties& gpu) const {
    if (command.empty()) return (OWN_FOLDER / "planner").string() + " names no planner";
    std::vector<std::string> arguments = command;
    arguments.insert(arguments.end(), {folder, gpu.name});
    for (i64 number : {gpu.capability, gpu.multiprocessors, gpu.shared_bytes, gpu.l2_bytes})
      arguments.push_back(std::to_string(number));
    arguments.push_back(std::to_string(i64(gpu.bandwidth)));
    for (const Request& request : requests) {
      std::string& digits = arguments.emplace_back();
      for (const unsigned char byte : request.bytes())
        for (int digit : {byte / 16, byte % 16}) digits += "0123456789abcdef"[digit];
    }
    return run_subprocess(arguments, seconds);
  }
};

// As `_cache.folder()` in Python. Empty if there is none.
fs::path cache_folder() {
  const auto variable = [](const char* name) { return std::string(secure_getenv(name) ?: ""); };
  const std::string home = variable("HOME"), chosen = variable("MATMILL_CACHE_DIR"), all = variable("XDG_CACHE_HOME");
  if (!chosen.empty()) return chosen.rfind("~/", 0) == 0 ? home + chosen.substr(1) : chosen;
  return !all.empty() ? all + "/matmill" : !home.empty() ? home + "/.cache/matmill" : "";
}

// It will hold code that gets executed, so it is private to its user.
bool make_writable_folder(const fs::path& path) {
  fs::path level;
  for (const fs::path& part : path) mkdir((level /= part).c_str(), 0700);
  return access(path.c_str(), W_OK | X_OK) == 0;
}

struct TemporaryFolder {
  std::string path = (fs::temp_directory_path() / "matmill-XXXXXX").string();

  TemporaryFolder() {
    if (!mkdtemp(path.data()))
      throw Failure(MATMILL_NO_PLAN, "neither the cache nor " + path + " can be written; set MATMILL_CACHE_DIR");
  }
  ~TemporaryFolder() {
    std::error_code ignored;
    fs::remove_all(path, ignored);
  }
};

struct Search {
  const std::vector<Request>& requests;
  Device device;
  Programs programs{requests.size()};
  std::string damage = {};  // what was wrong with a file, if any was

  // Returns those that are still missing.
  std::vector<Request> read(const fs::path& folder) {
    std::vector<Request> missing;
    for (std::size_t i = 0; i < requests.size(); ++i) {
      try {
        if (!programs[i] && !folder.empty()) programs[i] = read_plan(folder, requests[i], device);
      } catch (const DamagedPlan& error) {
        damage = error.what();
      }
      if (!programs[i]) missing.push_back(requests[i]);
    }
    return missing;
  }
};

}  // namespace

Programs find_programs(const std::vector<Request>& requests, Device device) {
  Search search{requests, device};
  if (search.read(OWN_FOLDER / "plans").empty()) return std::move(search.programs);
  if (!search.damage.empty()) throw Failure(MATMILL_DAMAGED_PLAN, search.damage + REMEDY);

  const Planner planner;
  const driver::Properties gpu = driver::properties(device);
  fs::path folder = cache_folder();
  if (!folder.empty()) folder = folder / "plans" / hash_text(planner.build + gpu.name);
  const std::vector<Request> missing = search.read(folder);
  if (missing.empty()) return std::move(search.programs);

  std::optional<TemporaryFolder> temporary;
  if (folder.empty() || !make_writable_folder(folder)) folder = temporary.emplace().path;
  const std::string fault = planner.run(folder, missing, gpu);
  if (const auto at = fault.find("RuntimeWarning: matmill"); at != fault.npos)  // the plan works, but is slow
    std::fprintf(stderr, "%s\n", fault.substr(at, fault.find('\n', at) - at).c_str());
  if (search.read(folder).empty()) return std::move(search.programs);
  throw Failure(search.damage.empty() ? MATMILL_NO_PLAN : MATMILL_DAMAGED_PLAN,
                (search.damage.empty() ? "no plan is stored for this product on " + gpu.name : search.damage) +
                    ", and the planner made none (" + fault + ")" + REMEDY);
}

}  // namespace matmill::capi
