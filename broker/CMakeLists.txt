add_subdirectory(core)

pkg_check_modules(liburing REQUIRED IMPORTED_TARGET liburing)
pkg_check_modules(inih REQUIRED IMPORTED_TARGET inih)

# All of ferryd but main(), so that tests and fuzzers can link its parts.
add_library(ferry_daemon STATIC
  config/config.c
  config/finish.c
  config/keys.c
  config/sources.c
  daemon.c
  io/access.c
  io/clients.c
  io/http.c
  io/listener.c
  io/log.c
  io/loop.c
  io/metrics.c
  io/monitor.c
  io/outbox.c
  io/parent.c
  io/poller_epoll.c
  io/poller_uring.c
  io/pulse.c
  io/socket_file.c
  io/tenant.c
  memory/host.c
  memory/host_limit.c
  settings.c
)
target_link_libraries(ferry_daemon PUBLIC
  ferry_core
  ferry_common
  PkgConfig::inih
  PkgConfig::jansson
  PkgConfig::liburing
  Threads::Threads
)

# Links between brokers. libfabric is loaded at run time, so only its headers are needed here.
pkg_check_modules(libfabric REQUIRED libfabric>=1.17)
pkg_check_modules(openssl REQUIRED IMPORTED_TARGET openssl>=3)
pkg_check_modules(hwloc REQUIRED IMPORTED_TARGET hwloc)
target_sources(ferry_daemon PRIVATE
  links/transport.c
  links/address.c
  links/config.c
  links/peers.c
  links/tls.c
  links/wire.c
  links/links.c
  move/domain.c
  move/endpoint.c
  move/fabric.c
  move/frames.c
  move/paths.c
  move/provider.c
  move/rail.c
  move/route.c
  move/stream.c
  move/topology.c
  move/worker.c
)
target_include_directories(ferry_daemon SYSTEM PUBLIC ${libfabric_INCLUDE_DIRS})
target_link_libraries(ferry_daemon PUBLIC PkgConfig::openssl PkgConfig::hwloc ${CMAKE_DL_LIBS})

if(FERRY_CUDA)
  target_sources(ferry_daemon PRIVATE memory/cuda_pool.c move/copier.c move/staging.c)
  target_link_libraries(ferry_daemon PRIVATE ferry_cuda)
else()
  target_sources(ferry_daemon PRIVATE memory/cuda_absent.c move/staging.c)
endif()

add_executable(ferryd main.c)
target_link_libraries(ferryd PRIVATE ferry_daemon)
