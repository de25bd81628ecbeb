# The C programs behind tools/benchmark. One whose peer is not installed is left out, and the cases
# that cases.ini gives to it are then skipped.
add_library(bench_harness STATIC harness.c)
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

# Between brokers.

# The parameter service.

# With a GPU.
