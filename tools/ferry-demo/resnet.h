/* resnet.h: the names and shapes of ResNet-50's parameters, for the demo and the benchmarks. */
#pragma once
#include "tensorferry.h"

#define RESNET_TENSORS 161

/** In static memory, with `bytes` set and no `data`. */
ferry_tensor *resnet_tensors(void);
