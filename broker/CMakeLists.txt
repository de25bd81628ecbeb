if(EXISTS ${CMAKE_CURRENT_SOURCE_DIR}/core/CMakeLists.txt)
  add_subdirectory(core)
endif()

pkg_check_modules(liburing REQUIRED IMPORTED_TARGET liburing)
pkg_check_modules(inih REQUIRED IMPORTED_TARGET inih)

# All of ferryd but main(), so that tests and fuzzers can link its parts.
add_library(ferry_daemon STATIC
  io/log.c
  io/loop.c
  io/poller_epoll.c
  io/poller_uring.c
)
target_link_libraries(ferry_daemon PUBLIC
  $<TARGET_NAME_IF_EXISTS:ferry_core>
  $<TARGET_NAME_IF_EXISTS:ferry_common>
  PkgConfig::inih
  PkgConfig::jansson
  PkgConfig::liburing
  Threads::Threads
)
if(FERRY_CUDA)
  target_sources(ferry_daemon PRIVATE memory/cuda_pool.c move/copier.c move/staging.c)
  target_link_libraries(ferry_daemon PRIVATE ferry_cuda)
else()
  target_sources(ferry_daemon PRIVATE memory/cuda_absent.c move/staging.c)
endif()
