# The ferry program always; the benchmarks and the demo with FERRY_BENCHMARKS.
if(EXISTS ${CMAKE_CURRENT_SOURCE_DIR}/ferry/CMakeLists.txt)
  add_subdirectory(ferry)
endif()
if(FERRY_BENCHMARKS)
  add_subdirectory(bench)
endif()
