# The ferry program always; the benchmarks and the demo with FERRY_BENCHMARKS.
add_subdirectory(ferry)
if(FERRY_BENCHMARKS)
  add_subdirectory(bench)
  add_subdirectory(ferry-demo)
endif()
