if(NOT FERRY_CUDA)
  add_library(ferry_gpu OBJECT absent.c)
  return()
endif()

add_library(ferry_gpu OBJECT after.c bus.c completion.c device.c forks.c groups.c mapping.c
                             plan.c routes.c transfer.c)
target_link_libraries(ferry_gpu PRIVATE ferry_cuda)
ferry_embed_kernels(ferry_gpu ferry_kernels kernels.cu)
