# The kernels stand apart, for their tests and for the benchmarks' baselines. Without contraction
# every variant rounds alike.
add_library(ferry_params_kernels STATIC kernels.c)
target_compile_options(ferry_params_kernels PRIVATE -O3 -ffp-contract=off -fno-math-errno)
target_link_libraries(ferry_params_kernels PUBLIC m)
if(CMAKE_SYSTEM_PROCESSOR STREQUAL x86_64)
  target_sources(ferry_params_kernels PRIVATE kernels_avx2.c kernels_avx512.c)
  set_source_files_properties(kernels_avx2.c PROPERTIES COMPILE_OPTIONS "-mavx2;-mf16c")
  set_source_files_properties(kernels_avx512.c PROPERTIES COMPILE_OPTIONS -mavx512f)
endif()

add_library(ferry_params OBJECT
  plan.c protocol.c runtime.c
  server.c store.c checkpoint.c work.c
  trainer.c joining.c transfers.c courier.c)
target_link_libraries(ferry_params PUBLIC ferry_params_kernels ferry_safetensors Threads::Threads)
if(FERRY_CUDA)
  target_sources(ferry_params PRIVATE accelerator.c)
  target_link_libraries(ferry_params PRIVATE ferry_cuda)
  ferry_embed_kernels(ferry_params params_kernels kernels.cu
                      -fmad=false -I${PROJECT_SOURCE_DIR}/client/include)
else()
  target_sources(ferry_params PRIVATE accelerator_absent.c)
endif()
