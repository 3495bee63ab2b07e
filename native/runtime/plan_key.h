// A Signature as stored plans hold it, whatever its layout in memory.
//
// A key begins with the 112 bytes of version 1, which describe a, b, c, bias, out and two float32 scales. Each operand
// that those do not describe follows, as its code and its fields. So a new operand changes no key that lacks it.
#pragma once

#include "runtime/signature.h"

namespace matmill {

// The device is left out.
std::string encode_key(const Signature& signature);

// Nothing, if the key is malformed or has a code that this release does not know.
std::optional<Signature> decode_key(const std::string& key);

}  // namespace matmill
