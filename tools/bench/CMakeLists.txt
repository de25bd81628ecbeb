# The C programs behind tools/benchmark. One whose peer is not installed is left out, and the cases
# that cases.ini gives to it are then skipped.
add_library(bench_harness STATIC harness.c rally.c)
target_link_libraries(bench_harness PUBLIC tensorferry PkgConfig::jansson Threads::Threads m)
add_custom_target(benchmarks)
add_dependencies(benchmarks ferryd)

# ferry_add_benchmark(NAME [SOURCES ...] [LIBRARIES ...]) builds NAME.c and any further sources.
function(ferry_add_benchmark name)
  cmake_parse_arguments(PARSE_ARGV 1 bench "" "" "SOURCES;LIBRARIES")
  add_executable(${name} ${name}.c ${bench_SOURCES})
  target_link_libraries(${name} PRIVATE bench_harness ${bench_LIBRARIES})
  add_dependencies(${name} ferryd)
  add_dependencies(benchmarks ${name})
endfunction()

pkg_check_modules(zmq QUIET IMPORTED_TARGET libzmq)

# On one host.
ferry_add_benchmark(handoff_bench)
ferry_add_benchmark(bulk_bench)
ferry_add_benchmark(scaling_bench)
if(zmq_FOUND)
  ferry_add_benchmark(queue_bench LIBRARIES PkgConfig::zmq)
endif()
pkg_check_modules(ucx QUIET IMPORTED_TARGET ucx)
if(ucx_FOUND)
  ferry_add_benchmark(ucx_bench LIBRARIES PkgConfig::ucx)
endif()
file(GLOB iceoryx_versions /usr/include/iceoryx/v2.*)
find_path(ICEORYX_INCLUDE iceoryx_binding_c/publisher.h HINTS ${iceoryx_versions})
find_library(ICEORYX_LIBRARY iceoryx_binding_c)
if(ICEORYX_INCLUDE AND ICEORYX_LIBRARY)
  ferry_add_benchmark(iceoryx_bench LIBRARIES ${ICEORYX_LIBRARY})
  target_include_directories(iceoryx_bench SYSTEM PRIVATE ${ICEORYX_INCLUDE})
endif()

# Between brokers.
if(zmq_FOUND)
  ferry_add_benchmark(remote_bench SOURCES ../ferry-demo/resnet.c LIBRARIES PkgConfig::zmq)
endif()

# The parameter service.
ferry_add_benchmark(work_queue_bench LIBRARIES ferry_params)
if(zmq_FOUND)
  ferry_add_benchmark(push_pull_bench LIBRARIES ferry_params_kernels PkgConfig::zmq)
endif()

# With a GPU.
if(FERRY_CUDA)
  ferry_add_benchmark(gpu_bench SOURCES gpu_common.c LIBRARIES ferry_cuda CUDA::cudart_static)
  ferry_embed_kernels(gpu_bench step_kernel gpu_step.cu)
  ferry_add_benchmark(gpu_sweep_bench SOURCES gpu_common.c LIBRARIES CUDA::cudart_static)
endif()
