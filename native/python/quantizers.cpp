// The calls that quantize or dequantize.
#include <nanobind/stl/array.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/tuple.h>

#include <numeric>

#include "python/reader.h"
#include "runtime/error.h"
#include "runtime/record.h"

namespace nb = nanobind;

namespace matmill::python {
namespace {

bool quantize(nb::tuple record) {
  const Problem problem = read_quantization(record, true);
  return run(problem, {{}, record[0], problem.matrices[SOURCE].dtype}, nullptr);
}

void quantize_both(nb::tuple first_record, nb::tuple second_record) {
  const Problem first = read_quantization(first_record, true), second = read_quantization(second_record, true);
  const auto is_matrix = [](const Problem& x) { return x.device == CPU && x.batch[0] * x.batch[1] == 1; };
  if (!is_matrix(first) || !is_matrix(second) || first.empty() || first.m != second.n || first.n != second.m)
    throw ValueError("the runtime quantizes both ways a matrix on the CPU that is not empty");
  const int threads = nb::cast<int>(hooks.cpu_threads());
  const nb::gil_scoped_release unlocked;
  cpu::quantize_both(first, second, threads);
}

// The call's a is the target.
bool dequantize(nb::handle record) {
  const CheckedCall call(record);
  const Array &target = *call[DEQUANTIZED], &weight = *call[B];
  if (!call.format || !call.linear || target.device == CPU || weight.rank > 3 || target.empty() ||
      !std::equal(target.shape, target.shape + target.rank, weight.shape, weight.shape + weight.rank))
    throw ValueError("the runtime dequantizes a packed weight on a GPU, into an array of its shape");
  return run(dequantization(call), call.allocator, nullptr);
}

std::optional<GroupSize> read_group_size(nb::handle x) {
  if (x.is_none()) return WHOLE_AXIS;
  i64 size;
  if (PyLong_CheckExact(x.ptr()) && nb::try_cast(x, size) && (size == 1 || size == SCALE_BLOCK)) return GroupSize(size);
  return {};
}

// Python takes whatever is not ordinary, and words the errors.
nb::object quantize_ordinary(nb::handle source, nb::handle dtype, nb::handle block) {
  if (!PyTuple_CheckExact(block.ptr()) || nb::len(block) != 2) return nb::none();
  const auto rows = read_group_size(block[0]), columns = read_group_size(block[1]);
  std::optional<DType> target;
  Array x;
  if (!rows || !columns || (*rows == 1 && *columns == 1) || !read_dtype(dtype, target) || !target ||
      bits_of(*target) != 8 || !read_ordinary(source, x) || is_integer(x.dtype) || bits_of(x.dtype) < 16 || !x.rank ||
      x.empty())
    return nb::none();
  Array q = x, scale = x;
  q.dtype = *target, scale.dtype = DType::float32;
  for (const auto& [axis, size] : {std::pair(x.rank - 2, *rows), std::pair(x.rank - 1, *columns)})
    if (axis >= 0) scale.shape[axis] = size == WHOLE_AXIS ? 1 : ceil_div(x.shape[axis], size);
  q.make_contiguous(), scale.make_contiguous();
  const Allocator allocate{{}, source, x.dtype};
  const nb::object new_q = allocate(q), new_scale = allocate(scale);
  const Problem problem = quantization(x, q, scale, {*rows, *columns}, Backend::any);
  record_quantization(x, q, scale, problem);
  return run(problem, allocate, nullptr) ? nb::object(nb::make_tuple(new_q, new_scale)) : nb::none();
}

// An 8-bit layer's whole call. The quantized rows of a, and then their scales, lie in one array of a's type.
nb::object quantize_and_multiply(nb::handle record) {
  constexpr i64 ALIGNMENT = 512;  // that of an array of their own
  Reader call(record);
  if (!call.read() || !call.allocator.makes_tensors() || call.options.backend != Backend::any) return nb::none();
  const Array& x = *call[A];
  if (is_integer(x.dtype) || bits_of(x.dtype) < 16 || !x.rank || x.empty() || bits_of(call[B]->dtype) != 8 ||
      !call[B_SCALE] || call[B_SCALE]->dtype != DType::float32 || call[OUT] ||
      (call[BIAS] && call[BIAS]->dtype != x.dtype && call[BIAS]->dtype != DType::float32))
    return nb::none();
  Array q = x, scale = x, scratch = x, result;
  const bool has_blocks = call.scaled_by(B_SCALE).along_k(*call[B_SCALE]).size > 1;
  const i64 k = x.shape[x.rank - 1], blocks = has_blocks ? ceil_div(k, SCALE_BLOCK) : 1;
  q.dtype = call[B]->dtype, scale.dtype = DType::float32, scale.shape[x.rank - 1] = blocks;
  q.make_contiguous(), scale.make_contiguous();
  call.arrays[A] = &q, call.arrays[A_SCALE] = &scale, call.out_dtype = x.dtype, call.options.allow_tf32 = false;
  check(call, result);
  if (result.empty()) return nb::none();

  const i64 rows = std::accumulate(x.shape, x.shape + x.rank - 1, i64(1), std::multiplies());
  const i64 scale_offset = ceil_div(rows * k, ALIGNMENT) * ALIGNMENT;
  scratch.rank = 1, scratch.shape[0] = ceil_div(scale_offset + bytes_of(scale.dtype, rows * blocks), bytes_of(x.dtype));
  scratch.make_contiguous();
  const nb::object made = call.allocator(result), owner = call.allocator(scratch);
  q.data = scratch.data, scale.data = scratch.data + scale_offset;

  const GroupSize columns = has_blocks ? SCALE_BLOCK : WHOLE_AXIS;
  const Problem steps[] = {quantization(x, q, scale, {1, columns}, Backend::any), canonical(call, result)};
  ProgramHandle found[2];
  for (int i = 0; x.device != CPU && i < 2; ++i)
    if (!(found[i].program = program_for(signature_of(steps[i])))) return nb::none();
  record_quantization(x, q, scale, steps[0]);
  record_product(call, false, steps[1]);
  for (int i = 0; i < 2; ++i) run(steps[i], call.allocator, &found[i]);
  return made;
}

}  // namespace

Problem read_quantization(nb::handle record, bool runs) {
  const auto [source, quantized, new_scale, block, backend] =
      nb::cast<std::tuple<nb::handle, nb::handle, nb::handle, std::array<std::optional<GroupSize>, 2>, nb::handle>>(
          record);
  Array x, q, scale;
  const Problem problem = quantization(
      read_array(source, "x", x), read_array(quantized, "the result", q), read_array(new_scale, "the scale", scale),
      {block[0].value_or(WHOLE_AXIS), block[1].value_or(WHOLE_AXIS)}, backend_of(backend));
  if (runs) record_quantization(x, q, scale, problem);
  return problem;
}

void define_quantizers(nb::module_& module) {
  module.def("quantize", quantize);
  module.def("quantize_both", quantize_both);
  module.def("dequantize", dequantize);
  module.def("quantize_ordinary", quantize_ordinary, nb::arg().none(), nb::arg().none(), nb::arg().none());
  module.def("quantize_and_multiply", quantize_and_multiply);
}

}  // namespace matmill::python
