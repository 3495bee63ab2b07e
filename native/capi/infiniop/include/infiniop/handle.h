#ifndef MATMILL_INFINIOP_HANDLE_H
#define MATMILL_INFINIOP_HANDLE_H

#include "../infinicore.h"
#include "status.h"

typedef struct InfiniopHandle {
  infiniDevice_t device;
  int device_id;
} InfiniopHandle, *infiniopHandle_t;

INFINI_FUNCTION infiniopStatus_t infiniopCreateHandle(infiniopHandle_t* handle, infiniDevice_t device, int device_id);
INFINI_FUNCTION infiniopStatus_t infiniopDestroyHandle(infiniopHandle_t handle);

#endif
