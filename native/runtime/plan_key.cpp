#include "runtime/plan_key.h"

#include <cstring>

namespace matmill {
namespace {

// The two directions share each list of fields. A field is a little-endian number, and an enum's is below `end`.
struct Writer {
  std::string key;

  template <class T>
  void operator()(const T& value, int bytes = 1, std::uint64_t = 0) {
    for (int i = 0; i < bytes; ++i) key += char(std::uint64_t(value) >> 8 * i);
  }
};

struct Reader {
  const std::string& key;
  std::size_t at = 0;
  bool is_valid = true;

  template <class T>
  void operator()(T& value, int bytes = 1, std::uint64_t end = -1) {
    std::uint64_t number = 0;
    for (int i = 0; i < bytes; ++i, ++at) number |= std::uint64_t(at < key.size() ? std::uint8_t(key[at]) : 0) << 8 * i;
    is_valid &= at <= key.size() && number < end;
    value = T(is_valid ? number : 0);
  }
};

template <class Field>
void layout_fields(Layout& x, Field& field) {
  field(x.dtype, 1, ARRAY_DTYPES), field(x.order, 1, std::size(ORDERS));
  field(x.aligned), field(x.whole_vectors), field(x.on_cache_lines);
  for (bool& repeats : x.repeats) field(repeats);
}

template <class Field>
void version_1_fields(Signature& x, Field& field) {
  static constexpr GroupSize GROUP_SIZES[] = {1, 128, WHOLE_AXIS};  // by their codes
  int zero = 0;
  for (i64* size : {x.batch, x.batch + 1, &x.m, &x.n, &x.k}) field(*size, 8);
  field(zero, 4);
  for (int operand : {A, B, C, BIAS, OUT}) layout_fields(x.layouts[operand], field);
  for (int operand : {A_SCALE, B_SCALE}) {
    Layout& scale = x.layouts[operand];
    bool present = scale.order != Order::absent;
    field(present);
    for (GroupSize& size : scale.group_size) {
      int code = present ? std::find(GROUP_SIZES, GROUP_SIZES + 2, size) - GROUP_SIZES : 0;
      field(code, 1, std::size(GROUP_SIZES));
      size = GROUP_SIZES[code];
    }
    scale = present ? Layout::strided(DType::float32, scale.group_size[0], scale.group_size[1]) : Layout{};
  }
  field(x.accumulator_dtype, 1, ARRAY_DTYPES), field(x.epilogue_dtype, 1, ARRAY_DTYPES);
  field(x.activation, 1, std::size(ACTIVATIONS)), field(x.form, 1, int(Form::list) + 1),
      field(x.kind, 1, int(Kind::quantization) + 1);
  field(x.options.backend, 1, std::size(BACKENDS)), field(x.options.allow_tf32), field(x.options.batch_invariant);
  field(zero), field(x.options.sm_limit, 2), field(zero, 6);
}

template <class Field>
void later_fields(int operand, Signature& x, Field& field) {
  field(operand, 1, OFFSETS + 1);
  layout_fields(x.layouts[operand], field);
  for (GroupSize& size : x.layouts[operand].group_size) field(size, 2);
}

}  // namespace

std::string encode_key(const Signature& signature) {
  Writer writer;
  Signature copy = signature;
  version_1_fields(copy, writer);
  const Signature described = decode_key(writer.key).value();
  copy = signature;
  for (int x = 0; x < OPERANDS; ++x)
    if (std::memcmp(&signature.layouts[x], &described.layouts[x], sizeof(Layout))) later_fields(x, copy, writer);
  return writer.key;
}

std::optional<Signature> decode_key(const std::string& key) {
  Reader reader{key};
  Signature signature{};
  version_1_fields(signature, reader);
  while (reader.at < key.size()) later_fields(0, signature, reader);
  return reader.is_valid ? std::optional(signature) : std::nullopt;
}

}  // namespace matmill
