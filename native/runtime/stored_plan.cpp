#include "runtime/stored_plan.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <cstring>
#include <map>
#include <mutex>
#include <optional>
#include <string_view>

#include "runtime/plan_key.h"

namespace matmill {
namespace {

constexpr std::string_view MAGIC = "matmill plan ";
constexpr std::size_t HASH_AT = MAGIC.size() + 2, HASH_DIGITS = 16;
constexpr int KERNEL_VERSION = 1;
constexpr off_t MOST_BYTES = 16 << 20;

using Fields = std::vector<std::string>;

template <class T>
std::string bytes_of_values(const T* values, std::size_t count) {
  return {reinterpret_cast<const char*>(values), count * sizeof(T)};
}

std::string pack(int version, const Fields& fields) {
  std::string rest;
  for (const std::string& field : fields) {
    const std::uint64_t length = field.size();
    rest += bytes_of_values(&length, 1) + field;
  }
  return std::string(MAGIC) + std::to_string(version) + '\n' + hash_text(rest) + rest;
}

// Gives no fields unless pack() wrote the content.
Fields unpack(int version, const std::string& content) {
  Fields fields;
  std::uint64_t length;
  for (std::size_t at = HASH_AT + HASH_DIGITS; at + sizeof length <= content.size(); at += length) {
    std::memcpy(&length, &content[at], sizeof length);
    at += sizeof length;
    if (length > content.size() - at || fields.size() > 64) return {};
    fields.push_back(content.substr(at, length));
  }
  return pack(version, fields) == content ? fields : Fields();
}

[[noreturn]] void refuse(const std::string& path, const std::string& fault) {
  throw DamagedPlan("the plan file " + path + " " + fault);
}

std::optional<Fields> read_fields(const std::string& path, int version, std::size_t least) {
  const int file = open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  if (file < 0 && (errno == ENOENT || errno == ENOTDIR)) return {};
  if (file < 0) refuse(path, std::string("cannot be read (") + std::strerror(errno) + ")");
  struct stat status;
  std::string content(fstat(file, &status) == 0 && status.st_size <= MOST_BYTES ? status.st_size : 0, 0);
  const bool whole = read(file, content.data(), content.size()) == ssize_t(content.size());
  close(file);
  Fields fields = unpack(version, content);
  if (!whole || fields.size() < least) refuse(path, "is damaged");
  return fields;
}

// Any GPU with these three numbers can run the plan.
std::string key_of(const Request& request, const driver::Properties& gpu) {
  const i64 numbers[] = {gpu.capability, gpu.multiprocessors, gpu.shared_bytes};
  return request.bytes() + bytes_of_values(numbers, 3);
}

driver::Function load_kernel(const std::string& folder, const std::string& name, Device device) {
  static std::mutex mutex;
  static std::map<std::pair<Device, std::string>, driver::Function> loaded;
  const std::lock_guard lock(mutex);
  if (const auto found = loaded.find({device, name}); found != loaded.end()) return found->second;
  const std::string path = folder + "/" + name;
  const std::optional<Fields> fields = read_fields(path, KERNEL_VERSION, 2);
  if (!fields) refuse(path, "is missing");
  return loaded[{device, name}] = driver::load(device, (*fields)[1], (*fields)[0]);
}

// In version 1 the first 48 slots were the inputs. An operation for each goes in front, so every slot keeps its number.
void add_inputs_of_version_1(std::vector<i64>& words) {
  constexpr int OPERATION_COUNT_AT = 3, MATRIX_SLOTS = 40, SLOTS = 48;
  if (words.size() <= OPERATION_COUNT_AT || words[OPERATION_COUNT_AT] >> 31) return words.clear();  // it is malformed
  words[OPERATION_COUNT_AT] += SLOTS;
  std::vector<i64> inputs;
  for (int slot = 0; slot < SLOTS; ++slot)
    inputs.insert(inputs.end(),
                  {Operation::input, slot < MATRIX_SLOTS ? SCALAR_INPUTS + slot : slot - MATRIX_SLOTS, 0});
  words.insert(words.begin() + OPERATION_COUNT_AT + 1, inputs.begin(), inputs.end());
}

Request request_for(Problem problem, bool is_fallback) {
  problem.device = 0;
  for (Matrix& x : problem.matrices) x.data = reinterpret_cast<char*>(std::uintptr_t(is_fallback));
  return {signature_of(problem), is_fallback};
}

}  // namespace

// FNV-1a. It finds damage and tells files apart; a folder of plans is trusted like the library itself.
std::string hash_text(const std::string& bytes) {
  unsigned long long hash = 0xcbf29ce484222325;
  for (const unsigned char byte : bytes) hash = (hash ^ byte) * 0x100000001b3;
  char text[HASH_DIGITS + 1];
  std::snprintf(text, sizeof text, "%016llx", hash);
  return text;
}

std::string Request::bytes() const { return pack(version, {encode_key(signature), is_fallback ? "fallback" : ""}); }

Request Request::from_bytes(const std::string& bytes) {
  for (int version = 1; version <= PLAN_VERSION; ++version) {
    const Fields fields = unpack(version, bytes);
    if (const auto signature = fields.size() == 2 ? decode_key(fields[0]) : std::nullopt)
      return {*signature, !fields[1].empty(), version};
  }
  throw ValueError("the C library comes from a later release of matmill; write it again with `matmill c-library`");
}

std::vector<Variant> variants_of(const Call& described) {
  std::vector<Variant> variants;
  Call call = described;
  for (int beta = 0; beta <= bool(call[C]); ++beta) {
    call.beta = beta;
    Variant& variant = variants.emplace_back(Variant{canonical(call, *call[OUT]), {}});
    for (Matrix& x : variant.problem.matrices) x.data = nullptr;
    variant.problem.symmetric = false;  // a plan is for any addresses
    if (variant.problem.device != CPU && !variant.problem.empty())
      variant.requests = {request_for(variant.problem, false), request_for(variant.problem, true)};
  }
  return variants;
}

StoredFile kernel_file(const std::string& cubin, const std::string& name) {
  const std::string content = pack(KERNEL_VERSION, {name, cubin});
  return {content.substr(HASH_AT, HASH_DIGITS) + ".kernel", content};
}

StoredFile plan_file(const Request& request, const driver::Properties& gpu, const std::vector<i64>& words,
                     const std::vector<std::string>& kernel_files) {
  Fields fields = {key_of(request, gpu), bytes_of_values(words.data(), words.size())};
  fields.insert(fields.end(), kernel_files.begin(), kernel_files.end());
  return {hash_text(fields[0]) + ".plan", pack(request.version, fields)};
}

std::unique_ptr<const Program> read_plan(const std::string& folder, const Request& request, Device device) {
  const std::string key = key_of(request, driver::properties(device)), path = folder + "/" + hash_text(key) + ".plan";
  const std::optional<Fields> fields = read_fields(path, request.version, 3);
  if (!fields && request.version == 1) return nullptr;
  if (!fields) return read_plan(folder, {request.signature, request.is_fallback, request.version - 1}, device);
  if ((*fields)[0] != key) refuse(path, "is for another product");
  std::vector<i64> words((*fields)[1].size() / sizeof(i64));
  std::copy_n((*fields)[1].data(), words.size() * sizeof(i64), reinterpret_cast<char*>(words.data()));
  if (request.version == 1) add_inputs_of_version_1(words);
  std::vector<driver::Function> functions;
  for (auto name = fields->begin() + 2; name != fields->end(); ++name)
    functions.push_back(load_kernel(folder, *name, device));
  try {
    return std::make_unique<Program>(words, functions);
  } catch (const ValueError& error) {
    refuse(path, std::string("cannot be used: ") + error.what());
  }
}

}  // namespace matmill
