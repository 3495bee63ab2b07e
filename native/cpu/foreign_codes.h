// Rewrites the codes of other libraries' checkpoints in the layout of runtime/packing.h, in one pass.
//
// nn/_formats has the same in torch's operations, for other devices. These check no shape. Both arrays are contiguous
// matrices, and `codes` is bytes.
#pragma once

#include "runtime/array.h"

namespace matmill::cpu {

// From bytes with even k in the high nibble.
void swap_nibbles(const Array& bytes, const Array& codes, int threads);

// From int32 words of (K * bits / 32, N), each with neighbouring codes of one column.
void transpose_words(const Array& words, const Array& codes, int threads);

// From int32 words of (K, N / 8), each with four even columns and then four odd ones. Rows are padded to whole words.
void transpose_nibbles(const Array& words, const Array& codes, int threads);

}  // namespace matmill::cpu
