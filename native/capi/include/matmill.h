/* matmill's C library:  out = activation(alpha * (a * a_scale) @ (b * b_scale) + beta * c + bias)
 *
 * Describe a product, create its plan once, and execute that as often as you like. Shapes, types and scales follow the
 * rules of matmill.matmul in Python. No function throws or aborts (but see matmill_set_threads), and one that fails
 * has written nothing.
 */
#ifndef MATMILL_H
#define MATMILL_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

typedef int32_t matmill_status;
enum {
  MATMILL_SUCCESS = 0,
  MATMILL_NULL_POINTER = 1,
  MATMILL_BAD_TYPE = 2,  /* an unknown type, or types that do not go together */
  MATMILL_BAD_SHAPE = 3, /* a wrong rank, a negative size, shapes that disagree, or a missing operand */
  MATMILL_TOO_LARGE = 4, /* a tensor has, or spans, 2^56 elements or more */
  MATMILL_BAD_VALUE = 5, /* any other argument, such as an option or an address that is not its type's multiple */
  MATMILL_OVERLAP = 6,   /* `out` or the workspace shares memory with another tensor, or `out` with itself */
  MATMILL_SHORT_WORKSPACE = 7,
  MATMILL_BAD_DEVICE = 8, /* no such GPU, or no driver */
  MATMILL_NO_PLAN = 9,    /* none is stored, and the planner is missing or has failed */
  MATMILL_DAMAGED_PLAN = 10,
  MATMILL_OUT_OF_MEMORY = 11,
  MATMILL_FAILED = 12 /* in the CUDA driver, for example */
};

/* Why this thread's last call failed. The text is for people, and lasts until the thread's next failure. */
const char* matmill_last_message(void);

typedef int32_t matmill_dtype;
enum {
  MATMILL_FLOAT16 = 0,
  MATMILL_BFLOAT16 = 1,
  MATMILL_FLOAT32 = 2,
  MATMILL_FLOAT64 = 3,
  MATMILL_INT8 = 4,
  MATMILL_INT32 = 5,
  MATMILL_FLOAT8_E4M3FN = 6,
  MATMILL_FLOAT8_E5M2 = 7
};

/* A product needs a, b and out. The code 7 is reserved. */
typedef int32_t matmill_operand;
enum {
  MATMILL_A = 0,
  MATMILL_B = 1,
  MATMILL_C = 2,
  MATMILL_BIAS = 3,
  MATMILL_OUT = 4,
  MATMILL_A_SCALE = 5,
  MATMILL_B_SCALE = 6
};

/* Each is 0 until it is set. */
typedef int32_t matmill_option;
enum {
  MATMILL_ACTIVATION = 0,      /* one of those below */
  MATMILL_ALLOW_TF32 = 1,      /* 1: a GPU may cut float32 operands to TF32 */
  MATMILL_BATCH_INVARIANT = 2, /* 1: a row's bits do not depend on how many rows come with it, or where */
  MATMILL_SM_LIMIT = 3         /* the most multiprocessors to take, or 0 for all */
};
enum { MATMILL_NO_ACTIVATION = 0, MATMILL_RELU = 1, MATMILL_GELU = 2, MATMILL_GELU_TANH = 3, MATMILL_SILU = 4 };

/* The description of a product. It has no addresses, and belongs to one thread while it is being changed. */
typedef struct matmill_product matmill_product;

matmill_status matmill_product_create(matmill_product** product);

/* `shape` and `strides` have `rank` numbers each, up to 64, and are copied. Strides count elements, and may be zero or
 * negative. Null strides mean contiguous rows. */
matmill_status matmill_product_set_tensor(matmill_product* product, matmill_operand operand, matmill_dtype dtype,
                                          int32_t rank, const int64_t* shape, const int64_t* strides);

matmill_status matmill_product_set_option(matmill_product* product, matmill_option option, int64_t value);

/* Null is allowed. */
void matmill_product_destroy(matmill_product* product);

/* How a product is computed on one device. It never changes, so several threads may execute it at once, each with its
 * own `out` and workspace. */
typedef struct matmill_plan matmill_plan;

enum { MATMILL_CPU = -1 };

/* `device` is MATMILL_CPU or the index of a CUDA device. The plan keeps no reference to `product`. The first plan of
 * its kind on a GPU can take seconds, unless `matmill c-library --shapes` has stored it. */
matmill_status matmill_plan_create(const matmill_product* product, int32_t device, matmill_plan** plan);

/* The device memory that an execution needs, at any alignment. It is 0 for most plans, and for all on the CPU. */
matmill_status matmill_plan_workspace_size(const matmill_plan* plan, size_t* bytes);

/* Each pointer is that of a tensor's first element, and null for a tensor that the product does not have. With
 * beta = 0, `c` is not read. `out` may be `c`, if both have the same description. Addresses that are not multiples of
 * 16 take a slower kernel.
 *
 * On a GPU it only enqueues on `stream`, a cudaStream_t or CUstream, so a graph can capture it. It does so in the
 * thread's current context if that is on the device, and otherwise in the device's primary context. Null is that
 * context's legacy default stream. On the CPU it ignores `stream`, and returns with the result. */
matmill_status matmill_plan_execute(const matmill_plan* plan, void* out, const void* a, const void* b, const void* c,
                                    const void* bias, const void* a_scale, const void* b_scale, double alpha,
                                    double beta, void* workspace, size_t workspace_bytes, void* stream);

/* The same, with the pointers in an array that a matmill_operand indexes. Any from `count` on are taken as null. */
matmill_status matmill_plan_execute_operands(const matmill_plan* plan, const void* const* operands, int32_t count,
                                             double alpha, double beta, void* workspace, size_t workspace_bytes,
                                             void* stream);

/* Null is allowed. Work that is enqueued or captured stays valid. */
void matmill_plan_destroy(matmill_plan* plan);

/* For all products on the CPU from now on: from 1 to 4096, or 0 for OpenMP's default. The bits do not depend on it.
 *
 * If the system refuses some threads, a product runs on fewer, or on the caller's alone. The threads are OpenMP's, and
 * the library finds out how many can be created just before OpenMP creates them. If OpenMP still cannot create one, as
 * when something else reaches the limit in between, it ends the process. A count of 1 never creates a thread. */
matmill_status matmill_set_threads(int32_t count);

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif
#endif
