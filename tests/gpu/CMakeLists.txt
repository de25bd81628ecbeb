# Each program is built twice: for a real GPU, and, with a ferryd of its own, on simulator.c.
if(NOT FERRY_CUDA)
  add_test(NAME gpu_tests COMMAND sh -c "echo 'skipped: built without CUDA'; exit 77")
  set_tests_properties(gpu_tests PROPERTIES LABELS gpu SKIP_RETURN_CODE 77)
  return()
endif()
enable_language(CXX)

add_library(gpu_support STATIC support.c)
target_link_libraries(gpu_support PUBLIC ferry_params_kernels system_support ferry_cuda)
ferry_embed_kernels(gpu_support test_kernels kernels.cu)

add_library(gpu_simulator OBJECT simulator.c simulator_kernels.cpp simulator_params.c)
target_link_libraries(gpu_simulator PUBLIC ferry_cuda ferry_params_kernels)
if(FERRY_SANITIZE)
  set_source_files_properties(simulator_kernels.cpp PROPERTIES COMPILE_OPTIONS
                              "-fsanitize=${FERRY_SANITIZE};-fno-sanitize-recover=all")
endif()

set(simulated ${PROJECT_BINARY_DIR}/simulated)
add_executable(simulated_ferryd ${PROJECT_SOURCE_DIR}/broker/main.c)
target_link_libraries(simulated_ferryd PRIVATE gpu_simulator ferry_daemon)
set_target_properties(simulated_ferryd PROPERTIES OUTPUT_NAME ferryd
                      RUNTIME_OUTPUT_DIRECTORY ${simulated}/bin)

foreach(topic chaos copy memory order params process remote)
  set(name gpu_${topic}_test)
  add_library(${name}_cases OBJECT ${topic}_test.c)
  target_link_libraries(${name}_cases PUBLIC gpu_support)

  ferry_add_test(${name} gpu LIBRARIES ${name}_cases)
  add_dependencies(${name} ferryd)

  ferry_add_test(simulated_${name} gpu
    SOURCES $<TARGET_OBJECTS:tensorferry>
    LIBRARIES ${name}_cases gpu_simulator ferry_gpu ferry_params ferry_common)
  add_dependencies(simulated_${name} simulated_ferryd)
  set_target_properties(simulated_${name} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${simulated}/bin)
  set_tests_properties(simulated_${name} PROPERTIES ENVIRONMENT FERRY_BUILD=${simulated})
endforeach()
target_sources(gpu_memory_test_cases PRIVATE ${PROJECT_SOURCE_DIR}/broker/memory/cuda_pool.c)
# It measures and exhausts the card's memory.
set_tests_properties(gpu_memory_test PROPERTIES RUN_SERIAL TRUE)
