#ifndef MATMILL_INFINIOP_OPERATOR_H
#define MATMILL_INFINIOP_OPERATOR_H

#include "handle.h"
#include "tensor_descriptor.h"

/* What an operator's descriptor begins with. */
typedef struct InfiniopDescriptor {
  infiniDevice_t device;
  int device_id;
} InfiniopDescriptor;

#endif
