#ifndef MATMILL_INFINIOP_TENSOR_DESCRIPTOR_H
#define MATMILL_INFINIOP_TENSOR_DESCRIPTOR_H

#include "../infinicore.h"
#include "status.h"

typedef struct InfiniopTensorDescriptor {
  infiniDtype_t dtype;
  size_t ndim;
  size_t* shape;
  int64_t* strides; /* in elements */
}* infiniopTensorDescriptor_t;

/* Both arrays are copied. Null strides mean contiguous rows. */
INFINI_FUNCTION infiniopStatus_t infiniopCreateTensorDescriptor(infiniopTensorDescriptor_t* tensor, size_t ndim,
                                                                const size_t* shape, const int64_t* strides,
                                                                infiniDtype_t dtype);
INFINI_FUNCTION infiniopStatus_t infiniopDestroyTensorDescriptor(infiniopTensorDescriptor_t tensor);

#endif
