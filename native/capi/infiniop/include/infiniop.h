/* The matmul part of InfiniCore's operator library, as it was in February 2025. Part of matmill. */
#include "infiniop/ops/matmul.h"
