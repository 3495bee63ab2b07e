#include "runtime/record.h"

#include <fcntl.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <mutex>
#include <unordered_set>

#include "runtime/list.h"

namespace matmill {
namespace {

const char* truth(bool value) { return value ? "true" : "false"; }

class Log {
 public:
  // Null if nothing is recorded. It is never destroyed, as other threads may still multiply when the process exits.
  static Log* instance() {
    static Log* const log = [] {
      const char* path = secure_getenv("MATMILL_RECORD");
      return path && *path ? new Log(path) : nullptr;
    }();
    return log;
  }

  bool is_new(const Problem& problem) {
    if (problem.empty()) return false;
    const Signature signature = problem.form == Form::list ? shared_signature(problem) : signature_of(problem);
    const std::lock_guard lock(mutex_);
    if (seen_.size() >= MOST_REMEMBERED) seen_.clear();
    return file_ >= 0 && seen_.insert(Signature::Hash()(signature)).second;
  }

  // In one write, so that processes can share the file. A line has the oldest version that can describe its call.
  void append(int version, const char* function, const std::string& fields, const Options& options) {
    const std::string line = R"({"format": "matmill-record", "version": )" + std::to_string(version) +
                             R"(, "function": ")" + function + '"' + fields + R"(, "backend": ")" +
                             BACKENDS[int(options.backend)] + R"(", "allow_tf32": )" + truth(options.allow_tf32) +
                             R"(, "batch_invariant": )" + truth(options.batch_invariant) + R"(, "sm_limit": )" +
                             std::to_string(options.sm_limit) + "}\n";
    const std::lock_guard lock(mutex_);
    if (file_ >= 0) write_whole(line);
  }

 private:
  static constexpr std::size_t MOST_REMEMBERED = 1 << 17;

  explicit Log(const char* path) : path_(path), file_(open(path, O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0666)) {
    if (file_ < 0)
      give_up(std::strerror(errno));
    else if (ends_within_a_line())
      write_whole("\n");
  }

  // The file's bytes, or 0 for a pipe or a terminal.
  off_t size() const {
    struct stat status;
    return fstat(file_, &status) == 0 && S_ISREG(status.st_mode) ? status.st_size : 0;
  }

  // A file ends so after a write that was cut short, or after an edit by hand.
  bool ends_within_a_line() const {
    const off_t bytes = size();
    if (bytes == 0) return false;
    char last = '\n';
    std::ifstream(path_).seekg(bytes - 1).get(last);
    return last != '\n';
  }

  // The limit on a file's size is checked first, as a write beyond it raises a signal that ends the process.
  void write_whole(const std::string& text) {
    rlimit limit;
    if (getrlimit(RLIMIT_FSIZE, &limit) == 0 && size() + text.size() > limit.rlim_cur)
      return give_up(std::strerror(EFBIG));
    ssize_t written;
    do written = write(file_, text.data(), text.size());
    while (written < 0 && errno == EINTR);
    if (written < ssize_t(text.size())) give_up(written < 0 ? std::strerror(errno) : "only a part of a line fitted");
  }

  // The products matter more than their record.
  void give_up(const char* reason) {
    std::fprintf(stderr, "matmill records nothing more, as it cannot write to MATMILL_RECORD=%s (%s)\n", path_.c_str(),
                 reason);
    if (file_ >= 0) close(std::exchange(file_, -1));
  }

  const std::string path_;
  int file_;
  std::mutex mutex_;
  std::unordered_set<std::size_t> seen_;
};

std::string field(const char* name, const std::string& value) { return ", \"" + std::string(name) + "\": " + value; }
std::string quoted(const std::string& text) { return '"' + text + '"'; }

std::string list_text(const i64* values, int count) {
  std::string text = "[";
  for (int i = 0; i < count; ++i) text += (i ? ", " : "") + std::to_string(values[i]);
  return text + "]";
}

// From x to its second, in x's elements. Two that lie apart are brought as close as leaves their alignment the same,
// so that a line holds no address and is the same in every process.
i64 elements_to(const Array& x, const Array& second) {
  const i64 size = bytes_of(x.dtype), vector = 16 / size;
  const i64 distance = (reinterpret_cast<std::intptr_t>(second.data) - reinterpret_cast<std::intptr_t>(x.data)) / size;
  i64 span = 1;
  for (int d = 0; d < x.rank; ++d) span += std::max<i64>(x.shape[d] - 1, 0) * std::abs(x.strides[d]);
  return std::abs(distance) < span ? distance : ceil_div(span, vector) * vector + (distance & (vector - 1));
}

std::string array_field(const char* name, Array x, bool transposed = false, const Array* second = nullptr) {
  if (transposed && x.rank > 1) {
    std::swap(x.shape[x.rank - 1], x.shape[x.rank - 2]);
    std::swap(x.strides[x.rank - 1], x.strides[x.rank - 2]);
  }
  const std::uintptr_t offset = reinterpret_cast<std::uintptr_t>(x.data) % 16 * 8 / bits_of(x.dtype);
  return field(name, R"({"dtype": )" + quoted(name_of(x.dtype)) + field("shape", list_text(x.shape, x.rank)) +
                         field("strides", list_text(x.strides, x.rank)) + field("offset", std::to_string(offset)) +
                         (second ? field("second", std::to_string(elements_to(x, *second))) : "") + "}");
}

// Undoes view_as_codes().
Array bytes_of_codes(const Call& call) {
  Array x = *call[B];
  const int per_byte = 8 / bits_of(x.dtype), last = x.rank - 1;
  if (!call.linear) std::swap(x.shape[last], x.shape[last - 1]), std::swap(x.strides[last], x.strides[last - 1]);
  for (int d = 0; d < last; ++d) x.strides[d] /= per_byte;
  x.dtype = DType::uint8, x.shape[last] = ceil_div(x.shape[last], per_byte);
  return x;
}

// The arrays of a packed weight are (..., N, ·) in any call. Those of another weight are transposed into b's place.
std::string operand_field(const Call& call, int operand) {
  const OperandInfo& info = OPERAND_INFO[operand];
  const Array x = call.format && operand == B ? bytes_of_codes(call) : *call[operand];
  return array_field(info.name, x, !call.format && call.linear && info.rows == Dimension::k,
                     call.gate ? call.gate->seconds[operand] : nullptr);
}

const char* function_of(const Call& call, const Problem& problem) {
  if (call[OFFSETS]) return call.indexed ? "indexed_matmul" : "ragged_matmul";
  return problem.form == Form::list ? "grouped_matmul" : "matmul";
}

}  // namespace

void record_product(const Call& call, bool in_place, const Problem& problem) {
  if (problem.form == Form::ragged_sum && call.linear) return;  // no public function could repeat it: see ragged.cpp
  Log* const log = Log::instance();
  if (!log || !log->is_new(problem)) return;
  std::string fields;
  for (int x = 0; x < OPERANDS; ++x)
    if (x == OUT ? in_place : call.reads(x)) fields += operand_field(call, x);
  if (call.format)
    fields += field("weight_format", quoted(call.format->name)) + field("group_size", std::to_string(call.group_size));
  fields += field("out_dtype", quoted(name_of(problem.matrices[OUT].dtype)));
  fields += field("activation", quoted(name_of(call.activation)));
  if (problem.symmetric) fields += field("symmetric", truth(true));
  if (const Gate* gate = call.gate)
    fields += field("gate", quoted(GATINGS[int(gate->gating)])) + field("full_gate", truth(gate->is_full()));
  log->append(call.gate || call.indexed ? 3 : call.format ? 2 : 1, function_of(call, problem), fields, call.options);
}

void record_quantization(const Array& x, const Array& q, const Array& scale, const Problem& problem) {
  Log* const log = Log::instance();
  if (!log || !log->is_new(problem)) return;
  const auto extent = [&](int axis) {
    const GroupSize size = problem.matrices[NEW_SCALE].group_size[axis];
    return size == WHOLE_AXIS ? "null" : std::to_string(size);
  };
  const std::string block = field("block", "[" + extent(0) + ", " + extent(1) + "]");
  log->append(1, "quantize", array_field("a", x) + array_field("out", q) + array_field("a_scale", scale) + block,
              problem.options);
}

}  // namespace matmill
