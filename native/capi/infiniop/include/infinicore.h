/* InfiniCore's devices and types, with the numbers that they had in February 2025. Part of matmill. */
#ifndef MATMILL_INFINICORE_H
#define MATMILL_INFINICORE_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
#define INFINI_FUNCTION extern "C" __attribute__((visibility("default")))
#else
#define INFINI_FUNCTION __attribute__((visibility("default")))
#endif

/* matmill drives the first two. */
typedef enum {
  INFINI_DEVICE_CPU,
  INFINI_DEVICE_NVIDIA,
  INFINI_DEVICE_CAMBRICON,
  INFINI_DEVICE_ASCEND,
  INFINI_DEVICE_METAX,
  INFINI_DEVICE_MOORE,
  INFINI_DEVICE_ILUVATAR,
  INFINI_DEVICE_KUNLUN,
  INFINI_DEVICE_SUGON
} infiniDevice_t;

/* A product takes F16, F32, F64 and BF16. */
typedef enum {
  INFINI_DTYPE_INVALID,
  INFINI_DTYPE_BYTE,
  INFINI_DTYPE_BOOL,
  INFINI_DTYPE_I8,
  INFINI_DTYPE_I16,
  INFINI_DTYPE_I32,
  INFINI_DTYPE_I64,
  INFINI_DTYPE_U8,
  INFINI_DTYPE_U16,
  INFINI_DTYPE_U32,
  INFINI_DTYPE_U64,
  INFINI_DTYPE_F8,
  INFINI_DTYPE_F16,
  INFINI_DTYPE_F32,
  INFINI_DTYPE_F64,
  INFINI_DTYPE_C8,
  INFINI_DTYPE_C16,
  INFINI_DTYPE_C32,
  INFINI_DTYPE_C64,
  INFINI_DTYPE_BF16
} infiniDtype_t;

/* The bytes of one element, or 0 for an unknown type. */
static inline size_t infini_sizeof(infiniDtype_t dtype) {
  static const unsigned char bytes[] = {0, 1, 1, 1, 2, 4, 8, 1, 2, 4, 8, 1, 2, 4, 8, 2, 4, 8, 16, 2};
  return (size_t)dtype < sizeof bytes ? bytes[dtype] : 0;
}

#endif
